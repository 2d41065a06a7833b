"""Each kind of dataset and of batch, against torch's loader."""
import collections
import dataclasses
import fractions
import itertools

import numpy
import torch
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, StackDataset, Subset, TensorDataset
from torch.utils.data import default_collate
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from headrace import DataLoader
from support import LoaderCase, Numbers, StatefulStream, Stream, StreamWithStatefulIterator, epochs, take

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Summary:
    total: int
    mean: fractions.Fraction


class Nested(Numbers):
    def __getitem__(self, index):
        return {
            "image": torch.full((2, 3), index, dtype=torch.uint8).t(),
            "array": numpy.arange(3, dtype=numpy.float32) + index,
            "scalars": (index, index / 2, index % 2 == 0, numpy.int16(index)),
            "text": [f"sample {index} \N{SNOWMAN}", b"\0bytes"],
            "point": Point(torch.tensor(index, dtype=torch.bfloat16), torch.empty(0)),
            7: collections.OrderedDict(b=index, a=-index),
        }


class Batched(Numbers):
    def __getitems__(self, indices):
        return [(index, len(indices), type(indices).__name__) for index in indices]


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


class Rewinding(IterableDataset):
    """It is its own iterator, so each call of `iter` starts it again."""

    def __iter__(self):
        self.numbers = iter(range(7))
        return self

    def __next__(self):
        return next(self.numbers)


class MapStyle(LoaderCase):
    def test_batch_sizes(self):
        for options in ({}, {"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None},
                        {"batch_size": 50}, {"batch_size": 50, "drop_last": True}):
            self.assert_loads_like_stock(Numbers(), take, **options)

    def test_an_empty_dataset(self):
        self.assert_loads_like_stock(Numbers(0))
        self.assert_loads_like_stock(Numbers(0), num_workers=[2], persistent_workers=True)

    def test_fewer_batches_than_workers(self):
        self.assert_loads_like_stock(Numbers(1), num_workers=[3])

    def test_the_datasets_of_torch_and_plain_sequences(self):
        tensors = TensorDataset(torch.arange(24.).view(8, 3), torch.arange(8))
        for dataset in (ConcatDataset([tensors, Subset(tensors, [5, 1])]),
                        StackDataset(a=tensors, b=range(8)),
                        list("abcde"), numpy.eye(5)):
            self.assert_loads_like_stock(dataset, take, batch_size=3, shuffle=True)

    def test_getitems_is_given_each_batch_whole(self):
        self.assert_loads_like_stock(Batched(), take, batch_size=4)
        self.assert_loads_like_stock(Subset(Batched(), [9, 3, 4]), take, batch_size=2)
        self.assert_loads_like_stock(Batched(), take, batch_size=None)


class Collation(LoaderCase):
    def test_nested_samples(self):
        self.assert_loads_like_stock(Nested(7), take, batch_size=3)
        self.assert_loads_like_stock(Nested(3), take, batch_size=None)

    def test_a_function_may_return_anything(self):
        for collate in (lambda samples: Summary(sum(samples), fractions.Fraction(sum(samples), len(samples))),
                        lambda samples: None, lambda samples: [], numpy.array, set):
            self.assert_loads_like_stock(Numbers(7), take, batch_size=3, collate_fn=collate)

    def test_a_function_may_change_what_the_default_one_gives(self):
        def collate(samples):
            batch = default_collate(samples)
            batch["image"] += 1
            return batch["image"][1:], batch["array"].sum()

        self.assert_loads_like_stock(Nested(7), take, batch_size=3, collate_fn=collate)

    def test_without_batching_a_function_is_given_each_sample(self):
        self.assert_loads_like_stock(Numbers(5), take, batch_size=None, collate_fn=str)

    def test_sparse_tensors(self):
        samples = [torch.eye(3).to_sparse() * number for number in range(4)]
        self.assert_loads_like_stock(samples, lambda loader: [(each.layout, each.to_dense().tolist())
                                                              for each in loader],
                                     batch_size=None)

    def test_batches_that_grow_and_shrink(self):
        sizes = [1, 300_000, 0, 20, 2_000_000, 70_000, 3]
        loader = DataLoader(sizes, None, num_workers=2, collate_fn=torch.arange)
        for size, batch in zip(sizes, loader, strict=True):
            self.assertTrue(torch.equal(batch, torch.arange(size)))


class Streams(LoaderCase):
    """A stream's samples hold draws from torch, NumPy and `random`, so those are compared too."""

    def test_workers_take_turns_and_drop_out_as_they_end(self):
        for options in ({"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}):
            self.assert_loads_like_stock(Stream(7, 0, 17), num_workers=(0, 1, 3), **options)

    def test_streams_with_state(self):
        for kind in (StatefulStream, StreamWithStatefulIterator):
            self.assert_loads_like_stock(kind(7, 12), batch_size=3)

    def test_persistent_workers_are_not_seeded_again(self):
        for kind in (Stream, StatefulStream):
            self.assert_loads_like_stock(kind(7, 12), lambda loader: epochs(loader, 3), num_workers=[2],
                                         batch_size=3,
                                         persistent_workers=True)

    def test_an_epoch_after_a_break_starts_afresh(self):
        def use(loader):
            return take(loader, 3), take(loader)

        self.assert_loads_like_stock(Stream(20, 20), use, batch_size=2)
        self.assert_loads_like_stock(Endless(), lambda loader: [take(loader, 5), take(loader, 5)],
                                     num_workers=[2],
                                     batch_size=2, persistent_workers=True)

    def test_persistent_workers_go_on_from_what_they_had_prefetched_at_a_break(self):
        for kind in (Stream, StatefulStream):
            self.assert_loads_like_stock(kind(30, 30), lambda loader: [take(loader, 3), *epochs(loader)], [2],
                                         batch_size=2, persistent_workers=True)

    def test_a_generator_seeds_the_workers(self):
        self.assert_like_stock(lambda loader: epochs(loader(Stream(4, 4), 2, num_workers=2,
                                                            generator=torch.Generator().manual_seed(5))))

    def test_a_state_dict_of_another_protocol_is_left_alone(self):
        class NeedsArguments(StatefulStream):
            def state_dict(self, samples_given):
                return {}

        class Abstract(StatefulStream):
            def state_dict(self):
                raise NotImplementedError

        for kind in (NeedsArguments, Abstract):
            self.assert_loads_like_stock(kind(5, 3), batch_size=2)

    def test_an_empty_stream(self):
        self.assert_loads_like_stock(Stream(0, 0))

    def test_one_that_is_its_own_iterator(self):
        for batch_size in (None, 2):
            self.assert_loads_like_stock(Rewinding(), lambda loader: take(loader, 20), batch_size=batch_size)

    def test_a_chain(self):
        self.assert_loads_like_stock(ChainDataset([Stream(3, 4), Stream(2, 0)]), take, batch_size=2)


class DataPipes(LoaderCase):
    def test_an_iterable_one_is_sharded_and_shuffled(self):
        for options in ({}, {"shuffle": True}, {"shuffle": False}):
            pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
            self.assert_loads_like_stock(pipe, batch_size=3, **options)

    def test_persistent_workers_shuffle_each_epoch_anew(self):
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
        self.assert_loads_like_stock(pipe, lambda loader: epochs(loader, 3), num_workers=[2], batch_size=3,
                                     persistent_workers=True)

    def test_a_map_style_one(self):
        self.assert_loads_like_stock(SequenceWrapper(range(10)).map(str), batch_size=3, shuffle=True)
