"""Samplers, the order of samples, and the trainer's generators, against torch's loader."""
import itertools

import numpy
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler
from torch.utils.data import WeightedRandomSampler

from headrace import DataLoader
from support import Fault, LoaderCase, Numbers, Stream, counters, draws, epochs, outcomes, plain, take

MODES = ({"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True},
         {"num_workers": 1, "prefetch_factor": 5})


def train(loader, steps=(None, 2, 9, None)):
    """Epochs of so many steps, with a draw in each step as for dropout."""
    return [[(plain(batch), draws()) for batch in itertools.islice(loader, count)] for count in steps]


class Echo:
    """Shows each index as the dataset got it."""

    def __getitem__(self, index):
        return repr(plain(index))


class Lazy:
    """Draws each index from the global generators only when it is asked for."""

    def __iter__(self):
        for _ in range(40):
            yield int(torch.randint(20, ())) + numpy.random.randint(20)


class Eager:
    """Draws its order in `iter`, which torch calls twice for an epoch with workers."""

    def __iter__(self):
        return iter(torch.randperm(40).tolist())


class Refilling:
    """A batch sampler that gives the same list each time, with other contents."""

    def __iter__(self):
        batch = []
        for start in range(0, 20, 2):
            batch[:] = start, start + 1
            yield batch


class Rewinding:
    """A batch sampler that is its own iterator, as Lightning's for prediction is."""

    def __iter__(self):
        self.batches = iter([[0, 1], [2, 3], [4]])
        return self

    def __next__(self):
        return next(self.batches)


class Shuffling(LoaderCase):
    def test_from_the_global_generator(self):
        for mode in MODES:
            with self.subTest(**mode):
                self.assert_like_stock(lambda loader: train(loader(Numbers(40), 4, True, **mode)))

    def test_from_a_generator(self):
        def scenario(loader_class):
            generator = torch.Generator().manual_seed(3)
            seen = train(loader_class(Numbers(40), 4, True, generator=generator, **mode))
            return seen, generator.get_state().tolist()

        for mode in MODES:
            with self.subTest(**mode):
                self.assert_like_stock(scenario)

    def test_a_loader_that_does_not_shuffle_still_draws_its_seed(self):
        self.assert_loads_like_stock(Numbers(), lambda loader: train(loader, [None, 1]), batch_size=4)

    def test_validation_in_the_middle_of_an_epoch(self):
        def scenario(loader):
            training, validation = (loader(Numbers(size), 4, True, num_workers=1) for size in (12, 6))
            return [(plain(batch), take(validation)) for batch in training]

        self.assert_like_stock(scenario)

    def test_two_loaders_in_step(self):
        def scenario(loader):
            return take(zip(*(loader(Numbers(), 4, True, num_workers=count) for _ in range(2))))

        for count in (0, 1):
            with self.subTest(num_workers=count):
                self.assert_like_stock(scenario)


class Samplers(LoaderCase):
    def test_those_of_torch(self):
        for sampler in (RandomSampler(range(22), replacement=True, num_samples=50),
                        SubsetRandomSampler([3, 9, 4, 1]),
                        WeightedRandomSampler(range(1, 23), 30)):
            self.assert_loads_like_stock(Numbers(), lambda loader: train(loader, [2, None]), batch_size=4,
                                         sampler=sampler)

    def test_set_epoch(self):
        def scenario(loader_class):
            sampler = DistributedSampler(range(22), num_replicas=2, rank=1)
            loader = loader_class(Numbers(), 4, sampler=sampler, **mode)
            return [sampler.set_epoch(epoch) or take(loader) for epoch in (0, 1, 5)]

        for mode in MODES:
            with self.subTest(**mode):
                self.assert_like_stock(scenario)

    def test_those_that_draw_from_the_global_generators(self):
        for mode, sampler in itertools.product(MODES, (Lazy(), Eager())):
            with self.subTest(sampler=type(sampler).__name__, **mode):
                self.assert_like_stock(lambda loader: train(loader(Numbers(40), 4, sampler=sampler, **mode),
                                                            [3, None]))

    def test_one_is_read_as_far_ahead_as_torch_reads_it(self):
        def scenario(loader_class):
            source = itertools.count()
            loader = loader_class(Numbers(), 2, sampler=source, **mode)
            return take(loader, 7), take(loader, 2), next(source)

        for mode in MODES:
            with self.subTest(**mode):
                self.assert_like_stock(scenario)

    def test_a_generator_object_serves_one_epoch(self):
        self.assert_like_stock(lambda loader: epochs(loader(Numbers(), 2, sampler=(n for n in range(7)),
                                                            num_workers=2)))

    def test_indices_of_any_type(self):
        indices = ["key", ("shard", 3), torch.tensor(4), torch.tensor([1, 2]), numpy.int32(5),
                   numpy.arange(2),
                   -1, 2**70, True, 0.5, None, slice(1, 3), {"row": 1}, [1, 2]]
        for batch_size in (None, 3):
            self.assert_loads_like_stock(Echo(), take, batch_size=batch_size, sampler=indices)

    def test_batch_samplers(self):
        for batches in ([[3], [1, 4, 1], (5, 9)], [torch.tensor([2, 6]), numpy.array([5, 3]), range(3)],
                        BatchSampler(RandomSampler(range(22)), 5, True)):
            self.assert_loads_like_stock(Echo(), batch_sampler=batches)

    def test_a_batch_sampler_that_is_its_own_iterator(self):
        self.assert_loads_like_stock(Numbers(), lambda loader: take(loader, 9), batch_sampler=Rewinding())

    def test_an_empty_batch(self):
        self.assert_loads_like_stock(Numbers(), take, batch_sampler=[[1], [], [2]], collate_fn=list)

    def test_a_batch_sampler_as_the_sampler(self):
        self.assert_loads_like_stock(torch.arange(10) * 2, batch_size=None,
                                     sampler=BatchSampler(RandomSampler(range(10)), 4, False))

    def test_a_batch_of_very_many_indices(self):
        self.assert_loads_like_stock(range(2**40), take, [1],
                                     batch_sampler=[list(range(2**33, 2**33 + 300_000))],
                                     collate_fn=sum)

    def test_a_list_that_the_sampler_refills(self):
        self.assertEqual(take(DataLoader(Numbers(), batch_sampler=Refilling(), num_workers=2)),
                         take(DataLoader(Numbers(20), 2)))

    def test_an_exception_reaches_the_trainer(self):
        def failing(after):
            yield from range(after)
            raise LookupError("no more")

        for count, after in itertools.product((0, 2), (0, 15)):
            with self.subTest(num_workers=count, after=after), self.assertRaisesRegex(LookupError, "no more"):
                take(DataLoader(Numbers(), sampler=failing(after), num_workers=count))


class Iterators(LoaderCase):
    def test_two_at_once(self):
        def use(loader):
            first = iter(loader)
            seen = take(first, 2)
            second = iter(loader)
            return seen, take(zip(second, first)), take(second)

        self.assert_loads_like_stock(Numbers(), use, batch_size=4, shuffle=True)
        self.assert_loads_like_stock(Stream(9, 9), use, batch_size=2)

    def test_with_persistent_workers_a_second_restarts_the_first(self):
        def use(loader):
            first = iter(loader)
            return take(first, 2), take(iter(loader), 1), take(first)

        self.assert_loads_like_stock(Numbers(), use, [2], batch_size=4, persistent_workers=True)

    def test_one_that_has_ended_stays_so(self):
        def use(loader):
            iterator = iter(loader)
            return iter(iterator) is iterator, take(iterator), outcomes(iterator), outcomes(iterator)

        self.assert_loads_like_stock(Numbers(5), use)
        self.assert_loads_like_stock(Stream(2, 3), use)

    def test_one_outlives_its_loader(self):
        self.assert_like_stock(lambda loader: take(iter(loader(Numbers(), 4, num_workers=2,
                                                               persistent_workers=True))))


class OutOfOrder(LoaderCase):
    def overtaken(self, make_dataset):
        """The samples in the order given, where the first try at sample 0 waits until one is given."""
        released = counters(1)
        dataset = make_dataset(Fault(lambda: self.eventually(lambda: released[0]), 0))
        seen = []
        for sample in DataLoader(dataset, None, num_workers=2, in_order=False):
            seen.append(sample)
            released[0] = 1
        return seen

    def test_a_slow_batch_is_overtaken(self):
        def is_overtaken():
            seen = self.overtaken(lambda visit: Numbers(10, visit))
            self.assertEqual(sorted(seen), list(range(10)))
            return seen[0] != 0

        # A worker that starts late may be asked for the late sample 0 before any other.
        self.eventually(is_overtaken, "sample 0 always came first")

    def test_a_slow_stream_is_overtaken_and_each_keeps_its_order(self):
        seen = [sample[0] for sample in self.overtaken(lambda visit: Stream(4, 6, visit=visit))]
        self.assertEqual(seen[0], 100)
        self.assertEqual(sorted(seen, key=lambda number: number // 100), [*range(4), *range(100, 106)])
