"""How workers start, what they see, and how they seed a batch."""
import multiprocessing
import os
import threading

import torch
from torch.utils.data import IterableDataset, get_worker_info

from headrace import DataLoader
from support import (Augmented, LoaderCase, Numbers, StockLoader, Stream, counters, draws, epochs, is_running,
                     seed_all, take, worker_pids)


class Introspecting(IterableDataset):
    tag = None

    def __iter__(self):
        info = get_worker_info()
        yield info.id, info.num_workers, info.seed, info.dataset is self, self.tag
        yield torch.initial_seed(), torch.get_num_threads(), torch.is_grad_enabled()
        yield multiprocessing.current_process().daemon, threading.current_thread() is threading.main_thread()


class Tagged(Numbers):
    tag = "none"

    def __getitem__(self, index):
        return self.tag


class Pids(Numbers):
    def __getitem__(self, index):
        return os.getpid()


def tag_with_draws(worker):
    get_worker_info().dataset.tag = (worker, *draws())


def tag_as_ready(worker):
    get_worker_info().dataset.tag = "ready"


class Starting(LoaderCase):
    def test_what_a_worker_sees(self):
        self.assert_loads_like_stock(Introspecting(), num_workers=[3], batch_size=None,
                                     worker_init_fn=tag_with_draws)

    def test_worker_init_fn_may_seed_a_stream(self):
        self.assert_loads_like_stock(Stream(3, 3), worker_init_fn=seed_all)

    def test_worker_init_fn_runs_before_a_map_style_dataset_is_read(self):
        self.assert_loads_like_stock(Tagged(), batch_size=2, worker_init_fn=tag_as_ready)

    def test_worker_init_fn_runs_once_in_each_process(self):
        for persistent, expected in ((False, [3, 3]), (True, [1, 1])):
            calls = counters(2)

            def count(worker):
                calls[worker] += 1

            epochs(DataLoader(Stream(2, 2), num_workers=2, worker_init_fn=count,
                              persistent_workers=persistent), 3)
            self.assertEqual(list(calls), expected)

    def test_the_trainer_is_no_worker(self):
        self.assertEqual(list(DataLoader(range(2), None, collate_fn=lambda _: get_worker_info())),
                         [None, None])
        take(DataLoader(Numbers(), num_workers=1))
        self.assertIsNone(get_worker_info())

    def test_only_new_workers_see_a_change_to_the_dataset(self):
        def scenario(loader_class):
            loader = loader_class(Tagged(4), num_workers=2, persistent_workers=persistent)
            first = take(loader)
            loader.dataset.tag = "changed"
            return first, take(loader)

        for persistent in (False, True):
            with self.subTest(persistent_workers=persistent):
                self.assert_like_stock(scenario)

    def test_persistent_workers_serve_every_epoch(self):
        loader = DataLoader(Pids(), None, num_workers=2, persistent_workers=True)
        makers = set(loader)
        workers = worker_pids()
        self.assertEqual(len(workers), 2)
        next(iter(loader))
        self.assertLessEqual(makers | set(loader), set(workers))
        self.assertEqual(worker_pids(), workers)

    def test_persistent_workers_can_be_shut_down_as_torchs_can_and_the_next_epoch_has_new_ones(self):
        loader = DataLoader(Numbers(3), None, num_workers=2, persistent_workers=True)
        iterator = iter(loader)
        iterator._shutdown_workers()
        self.assertEqual(worker_pids(), [])
        self.assertRaises(RuntimeError, next, iterator)
        self.assertEqual(list(loader), [0, 1, 2])

    def test_other_workers_end_with_their_epoch(self):
        loader = DataLoader(Pids(), None, num_workers=2)
        iterator = iter(loader)
        makers = set(iterator)
        self.assertNotIn(os.getpid(), makers)
        self.eventually(lambda: not any(map(is_running, makers)))

    def test_workers_end_at_a_break(self):
        loader = DataLoader(Pids(1000), None, num_workers=2)
        for _ in loader:
            workers = worker_pids()
            break
        self.assertEqual(len(workers), 2)
        self.eventually(lambda: not any(map(is_running, workers)))

    def test_a_loader_works_on_another_thread_than_the_one_that_started_it(self):
        iterator = iter(DataLoader(Numbers(200), None, num_workers=2))
        seen = []
        thread = threading.Thread(target=lambda: seen.append(next(iterator)))
        thread.start()
        thread.join()
        self.assertEqual(seen + list(iterator), list(range(200)))


class StartMethods(LoaderCase):
    def test_spawn(self):
        seed_all(1)
        expected = epochs(StockLoader(Stream(5), 2, num_workers=1, persistent_workers=True))
        seed_all(1)
        loader = DataLoader(Stream(5), 2, num_workers=1, persistent_workers=True,
                            multiprocessing_context="spawn")
        self.assertEqual(epochs(loader), expected)

    def test_forkserver(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        seed_all(1)
        expected = epochs(DataLoader(Augmented(), 4, True))
        seed_all(1)
        self.assertEqual(epochs(DataLoader(Augmented(), 4, True, num_workers=2,
                                           multiprocessing_context=context)),
                         expected)

    def test_a_dataset_that_cannot_be_pickled_is_refused(self):
        with self.assertRaisesRegex(TypeError, "pickle"):
            take(DataLoader([threading.Lock()], num_workers=1, multiprocessing_context="spawn"))


class Augmentation(LoaderCase):
    """A map-style dataset is seeded for each batch, which torch does not do."""

    def run_with(self, seed=1, **options):
        seed_all(seed)
        return epochs(DataLoader(Augmented(), 4, True, **options)), draws()

    def test_it_is_the_same_for_any_number_of_workers(self):
        expected = self.run_with(num_workers=0)
        for options in ({"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "prefetch_factor": 1},
                        {"num_workers": 2, "worker_init_fn": seed_all}):
            with self.subTest(**options):
                self.assertEqual(self.run_with(**options), expected)

    def test_it_is_the_same_for_any_number_of_persistent_workers(self):
        self.assertEqual(*(self.run_with(num_workers=count, persistent_workers=True) for count in (1, 3)))

    def test_no_draw_repeats_across_generators_batches_epochs_or_seeds(self):
        for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
            numbers = []
            for seed in (1, 2):
                seed_all(seed)
                loader = DataLoader(Augmented(6), None, **options)
                numbers += [number for _ in range(3) for sample in loader for number in sample[1:]]
            with self.subTest(**options):
                self.assertEqual(len(set(numbers)), 2 * 3 * 6 * 3)

    def test_a_generator_decides_it(self):
        first, second = (self.run_with(seed, num_workers=seed, generator=torch.Generator().manual_seed(9))[0]
                         for seed in (0, 2))
        self.assertEqual(first, second)

    def test_it_covers_collate_fn(self):
        first, second = (self.run_with(num_workers=count, collate_fn=lambda _: draws()) for count in (0, 2))
        self.assertEqual(first, second)

    def test_without_workers_it_leaves_the_trainers_generators_alone(self):
        def trainer_draws(loader):
            seed_all(1)
            return [draws() for _ in loader]

        self.assertEqual(trainer_draws(DataLoader(Augmented(), 4)),
                         trainer_draws(StockLoader(Augmented(), 4, num_workers=1)))
