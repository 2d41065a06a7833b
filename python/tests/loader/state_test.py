"""`state_dict` and `load_state_dict`: map-style datasets, samplers, and the state itself."""
import copy
import itertools
import json
import random
from unittest import mock

import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from headrace import DataLoader
from support import (Augmented, Cursor, Fault, Numbers, RewindsWhenRead, StateCase, StatefulStream, counters,
                     counting, draws, epochs, outcomes, plain, saved, seed_all, take, worker_pids)


class StatefulSampler:
    """Gives 22 numbers in each epoch, and goes on counting in the next."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        for _ in range(22 - self.given % 22):
            self.given += 1
            yield self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class SamplerWithStatefulIterator:
    def __init__(self):
        self.read = []

    def __iter__(self):
        return Cursor(range(22), lambda index: self.read.append(index) or index)


class Buckets:
    """Shuffles each bucket as it comes to it, and once more at the end."""

    def __iter__(self):
        for start in range(0, 24, 6):
            yield from random.sample(range(start, start + 6), 6)
        random.random()


class MapStyle(StateCase):
    def test_at_each_point_of_an_epoch(self):
        for count, steps in itertools.product((0, 2), (1, 5, 6)):
            with self.subTest(num_workers=count, steps=steps):
                self.assert_resumes(lambda: DataLoader(Augmented(), 4, True, num_workers=count), steps)

    def test_the_rest_of_the_epoch_needs_no_seed(self):
        for count, steps in itertools.product((0, 2), (0, 3)):
            with self.subTest(num_workers=count, steps=steps):
                self.assert_resumes(lambda: DataLoader(Augmented(), 4, True, num_workers=count), steps,
                                    later_epochs=0)

    def test_with_another_number_of_workers(self):
        for before, after in ((2, 0), (0, 3), (3, 1)):
            with self.subTest(before=before, after=after):
                self.assert_resumes(lambda: DataLoader(Augmented(), 4, True, num_workers=before), 2,
                                    lambda: DataLoader(Augmented(), 4, True, num_workers=after))

    def test_with_persistent_workers(self):
        self.assert_resumes(lambda: DataLoader(Augmented(), 4, True, num_workers=2, persistent_workers=True),
                            2,
                            later_epochs=2)

    def test_with_a_generator(self):
        def make(seed):
            return DataLoader(Augmented(), 4, True, generator=torch.Generator().manual_seed(seed), **options)

        for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
            with self.subTest(**options):
                self.assert_resumes(lambda: make(3), 2, lambda: make(4))

    def test_without_batching(self):
        self.assert_resumes(lambda: DataLoader(Augmented(), None, True, num_workers=1), 7)

    def test_consumed_samples_are_not_read_again(self):
        for count in (0, 2):
            loader = DataLoader(Numbers(40), 4, True, num_workers=count)
            consumed = torch.cat(list(itertools.islice(loader, 6))).tolist()
            reads = counters(40)
            resumed = DataLoader(Numbers(40, counting(reads)), 4, True, num_workers=count)
            resumed.load_state_dict(loader.state_dict())
            take(resumed)
            self.assertEqual([sample for sample in range(40) if not reads[sample]], sorted(consumed))

    def test_a_resumed_epoch_can_be_saved_again(self):
        self.assert_resumes_repeatedly(lambda: DataLoader(Augmented(), 4, True, num_workers=2), (1, 0, 3, 2))

    def test_out_of_order_it_gives_exactly_what_is_left(self):
        released = counters(1)
        # A second try at sample 0 must not hold the other worker too.
        dataset = Numbers(30, Fault(lambda: self.eventually(lambda: released[0]), 0))

        def make():
            return DataLoader(dataset, None, num_workers=2, in_order=False)

        loader = make()
        iterator = iter(loader)
        seen = [next(iterator), next(iterator)]
        resumed = make()
        resumed.load_state_dict(saved(loader.state_dict()))
        released[0] = 1
        self.assertEqual(sorted(seen + list(resumed)), list(range(30)))

    def test_a_batch_that_raised_counts_as_consumed(self):
        def make():
            return DataLoader(Numbers(8, lambda sample: 1 / (sample - 1)), None, num_workers=1)

        loader = make()
        self.assertIn(ZeroDivisionError, outcomes(loader, 3))
        resumed = make()
        resumed.load_state_dict(loader.state_dict())
        self.assertEqual(list(resumed), [3, 4, 5, 6, 7])


class Samplers(StateCase):
    def test_one_with_state(self):
        for count in (0, 2):
            with self.subTest(num_workers=count):
                self.assert_resumes(lambda: DataLoader(Augmented(), 4, sampler=StatefulSampler(),
                                                       num_workers=count), 2)

    def test_one_whose_iterator_has_state_is_not_read_again(self):
        sampler = SamplerWithStatefulIterator()
        self.assert_resumes(lambda: DataLoader(Augmented(), 4, sampler=SamplerWithStatefulIterator(),
                                               num_workers=2), 2,
                            lambda: DataLoader(Augmented(), 4, sampler=sampler, num_workers=2),
                            later_epochs=0)
        self.assertEqual(sampler.read, list(range(8, 22)))

    def test_one_with_few_snapshots(self):
        self.assert_resumes(lambda: DataLoader(Augmented(), 2, sampler=StatefulSampler(), num_workers=1,
                                               snapshot_every_n_steps=4), 7)

    def test_one_with_state_is_restored_though_the_resumed_epoch_is_left_unread(self):
        loader, resumed = (DataLoader(Numbers(), 2, sampler=StatefulSampler(), num_workers=1)
                           for _ in range(2))
        take(loader, 2)
        resumed.load_state_dict(saved(loader.state_dict()))
        take(resumed, 0)
        self.assertEqual(take(resumed), take(loader))

    def test_a_batch_sampler_with_state(self):
        class Batches(StatefulSampler):
            def __iter__(self):
                return ([index, index] for index in super().__iter__())

        self.assert_resumes(lambda: DataLoader(Augmented(), batch_sampler=Batches(), num_workers=2), 5)

    def test_those_without_state(self):
        for make in (lambda: WeightedRandomSampler(range(1, 23), 30), lambda: [5, 3, 8, 1, 9, 2, 7, 7, 4, 0],
                     lambda: RandomSampler(range(22), generator=torch.Generator().manual_seed(3))):
            with self.subTest(type(make()).__name__):
                self.assert_resumes(lambda: DataLoader(Augmented(), 2, sampler=make(), num_workers=2), 3)

    def test_one_that_rewinds_only_when_it_is_read(self):
        for count, steps in itertools.product((0, 1), (0, 1)):
            with self.subTest(num_workers=count, steps=steps):
                self.assert_resumes(lambda: DataLoader(Numbers(), 4, sampler=RewindsWhenRead(),
                                                       num_workers=count, snapshot_every_n_steps=3), steps)

    def test_one_that_comes_out_otherwise_is_warned_of(self):
        class ShufflingInPlace(list):
            def __iter__(self):
                random.shuffle(self)
                return super().__iter__()

        for count in (0, 2):
            loader, resumed = (DataLoader(Numbers(), 4, sampler=sampler, num_workers=count)
                               for sampler in (ShufflingInPlace(range(22)), ShufflingInPlace(range(22))))
            take(loader)
            take(loader, 2)
            resumed.load_state_dict(saved(loader.state_dict()))
            with self.subTest(num_workers=count), self.assertWarnsRegex(RuntimeWarning, "differs"):
                take(resumed)

    def resume_buckets(self, count, steps, after_each_step):
        """Gives what follows those steps, with no interruption and then on resuming."""
        loader, resumed = (DataLoader(range(24), 2, sampler=Buckets(), num_workers=count) for _ in range(2))
        iterator = iter(loader)
        for _ in range(steps):
            next(iterator)
            after_each_step()
        resumed.load_state_dict(saved(loader.state_dict()))
        generator = random.getstate()
        expected = take(iterator), random.random()
        random.setstate(generator)
        return expected, (take(resumed), random.random())

    def test_one_that_draws_from_a_global_generator_as_it_goes(self):
        for count, steps in itertools.product((0, 2), (2, 5, 11)):
            with self.subTest(num_workers=count, steps=steps):
                self.assertEqual(*self.resume_buckets(count, steps, lambda: None))

    def test_one_whose_generator_the_trainer_draws_from_too_is_warned_of(self):
        for count in (0, 2):
            seed_all(1)
            with self.subTest(num_workers=count), self.assertWarnsRegex(RuntimeWarning, "differs"):
                self.resume_buckets(count, 5, random.random)

    def test_another_number_of_replicas_is_refused(self):
        def make(replicas, rank):
            return DataLoader(Numbers(), 2, sampler=DistributedSampler(range(22), replicas, rank))

        loader = make(2, 0)
        take(loader, 2)
        # Lightning gives every rank the first one's state.
        other_rank = make(2, 1)
        other_rank.load_state_dict(loader.state_dict())
        with mock.patch("torch.utils.data.dataloader._get_distributed_settings", return_value=(2, 1)):
            self.assertEqual(take(other_rank), take(make(2, 1))[2:])
        with self.assertRaisesRegex(ValueError, "num_replicas was 2 and is now 3"):
            make(3, 0).load_state_dict(loader.state_dict())

    def test_set_epoch_may_come_after_iter(self):
        """Lightning resumes in this order."""
        def make():
            return DataLoader(Augmented(), 2, sampler=DistributedSampler(range(22), 2, 0), num_workers=2)

        loader = make()
        loader.sampler.set_epoch(3)
        iterator = iter(loader)
        take(iterator, 2)
        resumed = make()
        resumed.load_state_dict(loader.state_dict())
        again = iter(resumed)
        resumed.sampler.set_epoch(3)
        self.assertEqual(take(again), take(iterator))


class Protocol(StateCase):
    def make(self, **options):
        return DataLoader(Augmented(), 4, True, **options)

    def state_after(self, steps):
        loader = self.make()
        take(loader, steps)
        return loader.state_dict()

    def test_a_state_before_the_first_epoch_starts_and_draws_nothing(self):
        seed_all(1)
        expected = take(self.make())
        seed_all(1)
        loader = self.make(num_workers=2)
        state = saved(loader.state_dict())
        self.assertEqual(worker_pids(), [])
        self.assertEqual(take(loader), expected)
        seed_all(1)
        loader.load_state_dict(state)
        self.assertEqual(take(loader), expected)

    def test_saving_changes_nothing(self):
        def run(save):
            seed_all(1)
            loader = self.make(num_workers=2)
            return [(save(loader), plain(batch), draws())[1:] for _ in range(2) for batch in loader]

        self.assertEqual(run(DataLoader.state_dict), run(len))

    def test_a_state_after_stop_iteration_resumes_to_the_next_epoch(self):
        for make in (self.make, lambda: self.make(num_workers=2, persistent_workers=True),
                     lambda: DataLoader(StatefulStream(5, 3), 2, num_workers=2),
                     lambda: DataLoader(Augmented(), 4, True, generator=torch.Generator().manual_seed(3))):
            loader = make()
            take(loader)
            state, generator = saved(loader.state_dict()), torch.get_rng_state()
            expected = epochs(loader)
            resumed = make()
            resumed.load_state_dict(state)
            torch.set_rng_state(generator)
            self.assertEqual(epochs(resumed), expected)

    def test_a_state_takes_effect_at_the_next_iter_and_only_once(self):
        for options in ({}, {"num_workers": 2, "persistent_workers": True}):
            loader = self.make(**options)
            iterator = iter(loader)
            take(iterator, 2)
            state = loader.state_dict()
            expected = take(iterator)
            take(loader, 1)
            loader.load_state_dict(state)
            self.assertEqual(take(loader), expected)
            self.assertEqual(len(take(loader)), 6)

    def test_a_state_outlasts_an_iter_that_fails(self):
        state = self.state_after(2)
        loader = self.make(timeout=1)
        loader.load_state_dict(state)
        self.assertRaisesRegex(AssertionError, "timeout", iter, loader)
        self.assertEqual(loader.state_dict(), state)
        loader.timeout = 0
        self.assertEqual(len(take(loader)), 4)

    def test_a_subclass_wraps_the_epoch_after_a_spent_one_once(self):
        class Doubling(DataLoader):
            def __iter__(self):
                return (2 * batch for batch in super().__iter__())

        loader = Doubling(Numbers(3), None)
        take(loader, 3)
        loader.load_state_dict({**loader.state_dict(), "phase": "spent"})
        self.assertEqual(list(loader), [0, 2, 4])

    def test_an_empty_state_is_ignored(self):
        loader = self.make()
        loader.load_state_dict({})
        self.assertEqual(len(take(loader)), 6)

    def test_a_loaded_state_is_given_back_and_left_unchanged(self):
        state = self.state_after(2)
        original = copy.deepcopy(state)
        loader = self.make()
        loader.load_state_dict(state)
        self.assertEqual(plain(loader.state_dict()), plain(original))
        take(loader)
        self.assertEqual(plain(state), plain(original))

    def test_each_state_is_a_fresh_dictionary_that_accelerate_may_add_to(self):
        loader = self.make()
        take(loader, 2)
        state = loader.state_dict()
        state["_iterator_finished"] = False
        self.assertNotIn("_iterator_finished", loader.state_dict())
        loader.load_state_dict(state)
        self.assertEqual(len(take(loader)), 4)

    def test_a_state_survives_json(self):
        for make in (self.make, lambda: DataLoader(StatefulStream(9, 9), 2, num_workers=2)):
            loader = make()
            iterator = iter(loader)
            take(iterator, 3)
            resumed = make()
            resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
            self.assertEqual(take(resumed), take(iterator))

    def assert_refused(self, state, words, loader=None):
        loader = self.make() if loader is None else loader
        with self.assertRaisesRegex((TypeError, ValueError), words):
            loader.load_state_dict(state)
            take(loader)

    def test_a_later_version_is_refused(self):
        self.assert_refused({**self.state_after(2), "format": "headrace-dataloader/99"},
                            "/99.*headrace-dataloader/1")

    def test_what_is_no_state_of_this_loader_is_refused(self):
        for state in ("text", [1], {"_num_yielded": 3, "_iterator_finished": False}):
            with self.subTest(state=state):
                self.assert_refused(state, "state")

    def test_a_damaged_state_is_refused(self):
        state = self.state_after(2)
        for key in state:
            with self.subTest(missing=key):
                self.assert_refused({name: value for name, value in state.items() if name != key}, "state")
        self.assert_refused({**state, "position": {"next": 2}}, "damaged")

    def test_the_state_of_another_kind_of_dataset_is_refused(self):
        self.assert_refused(self.state_after(2), "state", DataLoader(StatefulStream(9), 4))

    def test_the_state_of_another_batch_size_or_length_is_refused(self):
        """Counting the same number of batches would repeat or leave out samples."""
        for loader in (DataLoader(Augmented(), 2, True), DataLoader(Augmented(50), 4, True)):
            with self.subTest(batches=len(loader)):
                self.assert_refused(self.state_after(2), "state", loader)
