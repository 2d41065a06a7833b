"""Exceptions in a worker, and `timeout`."""
import threading
import traceback

import torch
from torch.utils.data import IterableDataset

from headrace import DataLoader
from support import LoaderCase, Numbers, Stream, counters, outcomes, take


class BadSample(Exception):
    pass


class NeedsTwo(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path} is torn at line {line}")


def raising(error, *samples):
    def read_the_sample(sample):
        if sample in samples:
            raise error

    return read_the_sample


class FailsToStart(IterableDataset):
    def __iter__(self):
        raise BadSample("no shards")


class Exceptions(LoaderCase):
    def test_the_type_the_words_and_the_workers_traceback_are_kept(self):
        for error in (BadSample("torn"), KeyError("torn"), FileNotFoundError(2, "torn", "a.jpg"),
                      MemoryError("torn")):
            for dataset in (Numbers(4, raising(error, 2)), Stream(4, visit=raising(error, 2))):
                with self.subTest(error=error, dataset=type(dataset).__name__):
                    with self.assertRaises(type(error)) as caught:
                        take(DataLoader(dataset, num_workers=1))
                    printed = "".join(traceback.format_exception(caught.exception))
                    self.assertIs(type(caught.exception), type(error))
                    self.assertIn("torn", str(caught.exception))
                    self.assertIn("in read_the_sample\n", printed)

    def test_one_that_cannot_be_rebuilt_still_tells_its_story(self):
        class Local(Exception):
            pass

        for error in (NeedsTwo("torn", 3), Local("torn"), BadSample("torn", threading.Lock())):
            with self.subTest(error=error):
                with self.assertRaises(Exception) as caught:
                    take(DataLoader(Numbers(4, raising(error, 2)), num_workers=1))
                printed = "".join(traceback.format_exception(caught.exception))
                for words in ("torn", type(error).__name__, "read_the_sample"):
                    self.assertIn(words, printed)

    def test_it_takes_the_place_of_its_batch_and_the_epoch_goes_on(self):
        visit = raising(BadSample(), 0, 9, 21, 103)
        self.assert_loads_like_stock(Numbers(22, visit), outcomes, batch_size=4)
        self.assert_loads_like_stock(Stream(12, 7, visit=visit), outcomes, batch_size=2)

    def test_persistent_workers_serve_the_next_epoch(self):
        self.assert_loads_like_stock(Numbers(22, raising(BadSample(), 9)),
                                     lambda loader: [outcomes(loader, 3), outcomes(loader)], [2],
                                     batch_size=4, persistent_workers=True)

    def test_it_ends_a_stream_that_is_a_generator(self):
        class Generating(Stream):
            def __iter__(self):
                yield from super().__iter__()

        self.assert_loads_like_stock(Generating(6, 6, visit=raising(BadSample(), 3)), outcomes, batch_size=2)

    def test_stop_iteration_from_a_map_style_dataset(self):
        self.assert_loads_like_stock(Numbers(22, raising(StopIteration(), 9)), outcomes, batch_size=4)

    def test_from_collate_fn(self):
        self.assert_loads_like_stock(Numbers(6), outcomes, batch_size=None,
                                     collate_fn=raising(BadSample(), 2))

    def test_samples_that_do_not_stack(self):
        samples = [torch.zeros(2), torch.zeros(3), torch.zeros(2), torch.zeros(2), None, None]
        self.assert_loads_like_stock(samples, outcomes, batch_size=2)

    def test_from_worker_init_fn(self):
        for dataset in (Numbers(), Stream(3, 3)):
            with self.subTest(type(dataset).__name__), self.assertRaisesRegex(BadSample, "no device"):
                take(DataLoader(dataset, num_workers=2, worker_init_fn=raising(BadSample("no device"), 0, 1)))

    def test_from_the_worker_init_fn_of_one_worker(self):
        """Torch gives every worker a batch, so it never hides that one failed to start."""
        with self.assertRaisesRegex(BadSample, "no device"):
            take(DataLoader(Numbers(), sampler=range(10**9), num_workers=2,
                            worker_init_fn=raising(BadSample("no device"), 1)), 20_000)

    def test_from_iter_of_a_stream(self):
        for count in (0, 2):
            with self.subTest(num_workers=count), self.assertRaisesRegex(BadSample, "no shards"):
                take(DataLoader(FailsToStart(), num_workers=count))

    def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang(self):
        with self.assertRaisesRegex(TypeError, "pickle"):
            take(DataLoader(Numbers(), num_workers=1, collate_fn=lambda _: threading.Lock()))

    def test_an_index_that_cannot_be_pickled_is_an_error_and_no_hang(self):
        with self.assertRaisesRegex(TypeError, "pickle"):
            take(DataLoader(Numbers(), sampler=[threading.Lock()], num_workers=1))


class Timeout(LoaderCase):
    def test_it_raises_as_in_torch_and_the_batch_can_be_waited_for_again(self):
        for kind in (Numbers, Stream):
            released = counters(1)
            dataset = kind(4, visit=lambda _: self.eventually(lambda: released[0]))
            iterator = iter(DataLoader(dataset, num_workers=1, timeout=0.1, collate_fn=len))
            with self.subTest(kind.__name__):
                with self.assertRaisesRegex(RuntimeError, "DataLoader timed out after 0.1 seconds"):
                    next(iterator)
                released[0] = 1
                seen = [outcome for outcome in outcomes(iterator, 600) if outcome is not RuntimeError]
                self.assertEqual(seen, take([1] * 4))
