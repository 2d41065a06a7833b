"""The constructor, the attributes and `len`, against torch's."""
import copy
import inspect
import pickle
import warnings

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from headrace import DataLoader
from support import LoaderCase, Numbers, StockLoader, Stream, take, worker_pids


class SizedStream(Stream):
    def __len__(self):
        return 5


def refusal(call):
    try:
        call()
    except Exception as error:
        return type(error), str(error)
    return None


class Arguments(LoaderCase):
    def test_every_argument_of_torch_has_its_place_and_default(self):
        self.assertTrue(issubclass(DataLoader, StockLoader))
        ours, stock = (list(inspect.signature(each).parameters.values())
                       for each in (DataLoader, StockLoader))
        self.assertEqual([(each.name, each.kind, each.default) for each in ours[:len(stock)]],
                         [(each.name, each.kind, each.default) for each in stock])

    def test_wrong_arguments_are_refused_in_the_words_of_torch(self):
        sampler = SequentialSampler(range(4))
        batches = BatchSampler(sampler, 2, False)
        for dataset, options in [
            (Numbers(), {"num_workers": -1}),
            (Numbers(), {"timeout": -1}),
            (Numbers(), {"batch_size": 0}),
            (Numbers(), {"batch_size": 1.5}),
            (Numbers(), {"batch_size": None, "drop_last": True}),
            (Numbers(), {"prefetch_factor": 2}),
            (Numbers(), {"prefetch_factor": -1, "num_workers": 1}),
            (Numbers(), {"persistent_workers": True}),
            (Numbers(), {"multiprocessing_context": "fork"}),
            (Numbers(), {"multiprocessing_context": "thread", "num_workers": 1}),
            (Numbers(), {"multiprocessing_context": 3, "num_workers": 1}),
            (Numbers(), {"sampler": sampler, "shuffle": True}),
            (Numbers(), {"batch_sampler": batches, "batch_size": 2}),
            (Numbers(), {"batch_sampler": batches, "drop_last": True}),
            (Numbers(0), {"shuffle": True}),
            (Stream(4), {"shuffle": True}),
            (Stream(4), {"sampler": sampler}),
            (Stream(4), {"batch_sampler": batches}),
        ]:
            with self.subTest(**options):
                refused = self.assert_like_stock(lambda loader: refusal(lambda: loader(dataset, **options)))
                self.assertIsNotNone(refused)

    def test_arguments_that_torch_refuses_only_when_iterated_are_refused(self):
        for options in ({"timeout": 1}, {"prefetch_factor": 0, "num_workers": 1}):
            with self.subTest(**options):
                self.assertIsNotNone(refusal(lambda: take(StockLoader(Numbers(), **options))))
                _, words = refusal(lambda: take(DataLoader(Numbers(), **options)))
                self.assertNotIn("NoneType", words)

    def test_wrong_arguments_of_headrace_are_named(self):
        for name, value in [("pool_bytes", -1), ("pool_bytes", "big"), ("batch_timeout", -1),
                            ("batch_timeout", "soon"), ("snapshot_every_n_steps", -1), ("workers", [7000])]:
            with self.subTest(name=name, value=value), self.assertRaisesRegex((TypeError, ValueError), name):
                take(DataLoader(Numbers(), num_workers=1, **{name: value}))

    def test_the_attributes_are_those_of_torch(self):
        def describe(loader):
            names = ("batch_size", "drop_last", "num_workers", "timeout", "pin_memory", "persistent_workers",
                     "in_order", "collate_fn", "generator", "worker_init_fn", "multiprocessing_context")
            return [getattr(loader, name) for name in names], type(loader.sampler), type(loader.batch_sampler)

        for dataset, options in [(Numbers(), {"shuffle": True}), (Numbers(), {"batch_size": None}),
                                 (Stream(3), {})]:
            self.assert_loads_like_stock(dataset, describe, **options)

    def test_attributes_that_torch_fixes_cannot_be_assigned(self):
        loader = DataLoader(Numbers())
        for name in ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"):
            with self.subTest(name), self.assertRaisesRegex(ValueError, name):
                setattr(loader, name, None)

    def test_other_attributes_take_effect_at_the_next_epoch(self):
        def scenario(loader_class):
            loader = loader_class(Numbers(), 4, num_workers=1)
            first = take(loader)
            loader.collate_fn = sum
            loader.num_workers = 2
            return first, take(loader)

        self.assert_like_stock(scenario)

    def test_the_constructor_starts_nothing_and_draws_nothing(self):
        before = torch.get_rng_state()
        loader = DataLoader(Numbers(), shuffle=True, num_workers=2, persistent_workers=True)
        self.assertEqual(len(loader), 22)
        self.assertEqual(worker_pids(), [])
        self.assertTrue(torch.equal(torch.get_rng_state(), before))

    def test_a_loader_can_be_copied_and_pickled_between_epochs(self):
        loader = DataLoader(Numbers(), 4, num_workers=1)
        expected = take(loader)
        for other in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            self.assertEqual(take(other), expected)

    def test_the_class_takes_a_type_argument_and_a_subclass(self):
        class Doubling(DataLoader[int]):
            def __iter__(self):
                return (2 * batch for batch in super().__iter__())

        self.assertEqual(list(Doubling(Numbers(3), None, num_workers=1)), [0, 2, 4])

    def test_a_subclass_keeps_attributes_that_have_the_names_of_further_arguments(self):
        class Ported(DataLoader):
            def __init__(self, dataset):
                self.device = "meta"
                super().__init__(dataset)
                self.workers = 2

        loader = Ported(Numbers(2))
        self.assertEqual([batch.item() for batch in loader], [0, 1])
        self.assertEqual((loader.device, loader.workers), ("meta", 2))


class Length(LoaderCase):
    def test_of_the_loader_and_its_iterator(self):
        for dataset in (Numbers(), SizedStream(5, 0)):
            for options in ({"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}):
                self.assert_loads_like_stock(dataset, len, **options)
        self.assert_loads_like_stock(Numbers(), lambda loader: len(iter(loader)), batch_size=4)

    def test_a_stream_need_not_have_one(self):
        with self.assertRaises(TypeError):
            len(DataLoader(Stream(3)))

    def test_a_stream_that_outruns_it_is_warned_of(self):
        stream = SizedStream(5, 5)

        def is_warned_of(loader):
            len(loader)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                take(loader)
            return any("IterableDataset" in str(warning.message) for warning in caught)

        for count in (1, 2):
            warned = self.assert_like_stock(lambda loader: is_warned_of(loader(stream, num_workers=count)))
            self.assertEqual(warned, count == 2)
