"""Torchdata's StatefulDataLoader as the reference for the protocol of states."""
import itertools

from support import ClientCase, Samples, StreamOfSamples, as_lists, column

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

from headrace import DataLoader


class Logging(torch.utils.data.IterableDataset):
    """Each sample lists the calls that its worker's dataset and iterator have had."""

    def __init__(self):
        self.calls = []

    def __iter__(self):
        self.calls.append("iter")
        return LoggingIterator(self.calls)

    def state_dict(self):
        return {"of": "dataset"}

    def load_state_dict(self, state):
        self.calls.append(state)


class LoggingIterator:
    def __init__(self, calls):
        self.calls = calls

    def __iter__(self):
        return self

    def __next__(self):
        return repr(self.calls)

    def state_dict(self):
        return {"of": "iterator"}

    def load_state_dict(self, state):
        self.calls.append(state)


class Protocol(ClientCase):
    def resumed_epochs(self, make, steps):
        """Two epochs after a state that was saved at `steps`, or after StopIteration for None."""
        torch.manual_seed(1)
        loader = make()
        list(itertools.islice(iter(loader), steps))
        resumed = make()
        resumed.load_state_dict(loader.state_dict())
        return [[as_lists(batch) for batch in resumed] for _ in range(2)]

    def assert_like_torchdata(self, make, workers=(0, 2), steps=(0, 3, 6, None)):
        for count, step in itertools.product(workers, steps):
            with self.subTest(num_workers=count, steps=step):
                expected, actual = (self.resumed_epochs(lambda: make(each, count), step)
                                    for each in (StatefulDataLoader, DataLoader))
                self.assertEqual(*([column(epoch, "index") for epoch in run] for run in (actual, expected)))
                self.assert_on_headrace(actual[1], count > 0)

    def test_a_map_style_dataset(self):
        self.assert_like_torchdata(lambda loader, count: loader(Samples(), 4, num_workers=count))

    def test_a_stream(self):
        self.assert_like_torchdata(lambda loader, count: loader(StreamOfSamples(), 4, num_workers=count))

    def test_torchdatas_distributed_sampler(self):
        def make(loader, count):
            sampler = StatefulDistributedSampler(range(48), 2, 1)
            return loader(Samples(48), 4, sampler=sampler, num_workers=count)

        self.assert_like_torchdata(make, steps=[3])
        # Without workers, torchdata departs from its own protocol here, and gives an empty epoch.
        self.assert_like_torchdata(make, [2], [None])

    def test_torchdatas_random_sampler(self):
        self.assert_like_torchdata(lambda loader, count: loader(
            Samples(), 4, sampler=RandomSampler(range(24), generator=torch.Generator().manual_seed(3)),
            num_workers=count), [0], [3, None])

    def test_the_order_of_calls_on_resuming(self):
        def calls(loader_class, count):
            first, second = (loader_class(
                Logging(), None, num_workers=count,
                worker_init_fn=lambda _: torch.utils.data.get_worker_info().dataset.calls.append("init"))
                for _ in range(2))
            next(iter(first))
            second.load_state_dict(first.state_dict())
            return next(iter(second))

        for count in (0, 1):
            with self.subTest(num_workers=count):
                self.assertEqual(calls(DataLoader, count), calls(StatefulDataLoader, count))

    def test_its_states_are_refused_and_not_misread(self):
        with self.assertRaisesRegex(ValueError, "state"):
            DataLoader(Samples()).load_state_dict(StatefulDataLoader(Samples()).state_dict())
