"""Exceptions in a worker, and `timeout`."""
import threading
import traceback

import torch
from torch.utils.data import IterableDataset

from headrace import DataLoader
from support import LoaderCase, Numbers, StatefulStream, Stream, counters, outcomes, take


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


def throw(kind):
    raise kind


class RaisesWhenUnpickled:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        return throw, (self.kind,)


def spoiling(sample, kind):
    """Gives a collate_fn that makes the trainer raise as it decodes that sample. The others are numbers."""
    def collate(given):
        number = given[0] if isinstance(given, tuple) else given
        return (number, RaisesWhenUnpickled(kind)) if number == sample else number

    return collate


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
        iterator = iter(DataLoader(Numbers(), sampler=range(10**9), num_workers=2,
                                   worker_init_fn=raising(BadSample("no device"), 1)))
        with self.assertRaisesRegex(BadSample, "no device"):
            self.eventually(lambda: not take(iterator, 100))

    def test_the_traceback_from_worker_init_fn_does_not_grow(self):
        iterator = iter(DataLoader(Numbers(), num_workers=1, worker_init_fn=raising(BadSample(), 0)))
        texts = set()
        for _ in range(3):
            with self.assertRaises(BadSample) as caught:
                next(iterator)
            texts.add(str(caught.exception))
        self.assertEqual(len(texts), 1)

    def test_a_stream_that_failed_to_start_is_not_saved_as_ended(self):
        loader = DataLoader(Stream(2, 2), None, num_workers=2, worker_init_fn=raising(BadSample(), 1))
        self.assertEqual(outcomes(loader).count(BadSample), 1)
        self.assertEqual(outcomes(loader, 2)[1], BadSample)
        resumed = DataLoader(Stream(2, 2), None, num_workers=2)
        resumed.load_state_dict(loader.state_dict())
        with self.assertWarnsRegex(UserWarning, "read again"):
            self.assertEqual(sorted(sample[0] for sample in resumed), [1, 100, 101])

    def test_a_batch_that_cannot_be_decoded_takes_only_its_own_place(self):
        for dataset in (Numbers(6), Stream(6)):
            loader = DataLoader(dataset, None, num_workers=1, collate_fn=spoiling(1, BadSample))
            self.assertEqual(outcomes(loader), [*take([0]), BadSample, *take(range(2, 6))])

    def test_ctrl_c_while_a_batch_is_decoded_never_skips_it_silently(self):
        for dataset in (Numbers(6), StatefulStream(6)):
            loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True,
                                collate_fn=spoiling(1, KeyboardInterrupt))
            iterator = iter(loader)
            self.assertRaises(KeyboardInterrupt, list, iterator)
            with self.assertRaisesRegex(RuntimeError, "load_state_dict"):
                next(iterator)
            loader.collate_fn = spoiling(None, None)
            loader.load_state_dict(loader.state_dict())
            self.assertEqual(list(loader), [1, 2, 3, 4, 5])

    def test_persistent_workers_serve_the_epoch_after_such_a_ctrl_c(self):
        sampler = [0, 1, 2]
        loader = DataLoader(Numbers(), None, sampler=sampler, num_workers=1, persistent_workers=True,
                            collate_fn=spoiling(1, KeyboardInterrupt))
        self.assertRaises(KeyboardInterrupt, list, loader)
        sampler.remove(1)
        self.assertEqual(list(loader), [0, 2])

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
