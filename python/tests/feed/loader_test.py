"""Epochs, state, workers that come and go, and errors."""
import asyncio
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from support import LIMIT_S, FeedCase, numbered

from headrace_feed import (Batch, BatchError, BatchId, DatasetMismatchError, Error, Loader, NoWorkerError,
                           Permutation, StateError, BatchWriter, rank_from_environment)


def indices(batches: Iterable[Batch]) -> list[int]:
    return [int(batch["index"][-1]) for batch in batches]


def fails_at_two(id: BatchId, writer: BatchWriter) -> None:
    if id.index == 2:
        raise ValueError("the café is shut")
    numbered(id, writer)


class Loading(FeedCase):
    def test_a_rank_gets_its_share_and_resumes(self) -> None:
        worker = self.worker(batches=7)
        options = {"seed": 5, "rank": 1, "world_size": 2, "pad": True}
        first, second = self.loader(worker, **options), self.loader(worker, **options)
        self.assertEqual(len(first), 4)
        self.assertEqual(next(first.epoch(3)).id, BatchId(5, 3, 1))
        second.restore(first.state())
        self.assertEqual(second.current_epoch, 3)
        self.assertEqual(indices(second.epoch(3)), [3, 5, 0])
        with self.assertRaises(StateError):
            second.restore(first.state()[:-1])

    def test_other_ranks_resume_an_evaluation_which_can_start_afresh(self) -> None:
        worker = self.worker(batches=7)
        before = [self.loader(worker, rank=rank, world_size=2, uneven=True) for rank in range(2)]
        next(before[1].epoch(0))
        after = self.loader(worker, rank=0, world_size=3, uneven=True, second_tries=False,
                            prefetch_next_epoch=False)
        after.restore_all(loader.state() for loader in before)
        self.assertEqual(indices([next(after.epoch(0))]), [0])
        self.assertEqual(indices([next(after.epoch(0))]), [4])
        self.assertEqual(indices(after.restart_epoch(0)), [0, 3, 6])
        idle = self.loader(worker, rank=7, world_size=8, uneven=True)
        self.assertEqual((len(idle), list(idle.epoch(0))), (0, []))

    def test_threads_that_share_an_epoch_get_each_batch_once(self) -> None:
        loader = self.loader(self.worker(batches=200))
        with ThreadPoolExecutor(3) as others:
            shares = others.map(indices, [loader.epoch(0)] * 3)
        self.assertEqual((sorted(sum(shares, [])), loader.stats().batches), (list(range(200)), 200))

    def test_workers_are_swapped_mid_epoch(self) -> None:
        old, new = self.worker(batches=40), self.worker(batches=40)
        loader = self.loader(old, order="first_ready")
        epoch = loader.epoch(0)
        seen = indices([next(epoch)])
        self.assertTrue(loader.remove_worker(old.address))
        self.assertFalse(loader.remove_worker(old.address))
        loader.add_worker(new.address)
        self.assertEqual(sorted(seen + indices(epoch)), list(range(40)))
        stats = loader.stats()
        self.assertEqual((stats.batches, [worker.address for worker in stats.workers]), (40, [new.address]))
        self.assertIn("headrace_feed_batches_total 40\n", loader.prometheus())

    def test_a_worker_with_little_memory_still_serves(self) -> None:
        def make(id: BatchId, writer: BatchWriter) -> None:
            writer.add("padding", [0] * 4000)
            numbered(id, writer)

        loader = self.loader(self.worker(make, 30, pool_bytes=80 << 10), prefetch=8)
        self.assertEqual(indices(loader.epoch(0)), list(range(30)))

    def test_an_exception_reaches_the_trainer(self) -> None:
        epoch = self.loader(self.worker(fails_at_two), seed=9).epoch(4)
        self.assertEqual(indices([next(epoch), next(epoch)]), [0, 1])
        for _ in range(2):
            with self.assertRaises(BatchError) as caught:
                next(epoch)
            error = pickle.loads(pickle.dumps(caught.exception))
            self.assertEqual(error.id, BatchId(9, 4, 2))
            self.assertRegex(str(error), "^batch 2 of epoch 4 .*ValueError: the café is shut\n.*fails_at_two")

    def test_a_failed_batch_is_skipped_or_retried(self) -> None:
        loader = self.loader(self.worker(fails_at_two, 4), on_error="skip")
        self.assertEqual((indices(loader.epoch(0)), loader.stats().skipped), ([0, 1, 3], 1))

        faults = [OSError("try again")] * 2

        def flaky(id: BatchId, writer: BatchWriter) -> None:
            if faults:
                raise faults.pop()
            numbered(id, writer)

        loader = self.loader(self.worker(flaky, 1), on_error="retry", retries=2)
        self.assertEqual((indices(loader.epoch(0)), loader.stats().failures), ([0], 2))

    def test_an_exception_of_any_class_fails_only_its_batch(self) -> None:
        faults = {1: asyncio.CancelledError, 2: GeneratorExit, 3: BaseException}

        def make(id: BatchId, writer: BatchWriter) -> None:
            if id.index in faults:
                raise faults[id.index]
            numbered(id, writer)

        worker = self.worker(make, 5)
        self.assertEqual(indices(self.loader(worker, on_error="skip").epoch(0)), [0, 4])
        with self.assertRaisesRegex(BatchError, "^batch 1 .*CancelledError"):
            list(self.loader(worker).epoch(0))

    def test_a_stuck_batch_is_named_and_fails_at_its_deadline(self) -> None:
        go = threading.Event()

        def make(id: BatchId, writer: BatchWriter) -> None:
            if id.index == 1:
                go.wait(LIMIT_S)
            numbered(id, writer)

        worker = self.worker(make, 3).start(make, threads=7)
        self.addCleanup(go.set)
        with self.assertRaisesRegex(BatchError, "^batch 1 .*batch_timeout"):
            list(self.loader(worker, batch_timeout=1.5).epoch(0))

        loader = self.loader(worker, second_tries=False)
        with ThreadPoolExecutor(1) as other:
            taken = other.submit(indices, loader.epoch(0))
            self.eventually(lambda: (awaited := loader.stats().awaited) is not None
                            and (awaited.id, awaited.worker) == (BatchId(0, 0, 1), worker.address)
                            and awaited.age_seconds > 0.1)
            go.set()
            self.assertEqual(taken.result(), [0, 1, 2])
        stats = loader.stats()
        self.assertEqual((stats.awaited, stats.asked_again), (None, 0))
        for times in (stats.wait_seconds, stats.make_seconds):
            self.assertTrue(0 <= times.p50 <= times.p90 <= times.p99 > 0, times)

    def test_an_epoch_whose_end_was_not_seen_is_repeated_by_restart_epoch(self) -> None:
        loader = self.loader(self.worker(batches=3))
        for start, counts in ((loader.epoch, [3, 0, 3]), (loader.restart_epoch, [3, 3, 3])):
            self.assertEqual([len(list(zip(range(3), start(0)))) for _ in counts], counts)

    def test_a_make_that_returns_its_batch_is_an_error(self) -> None:
        with self.assertRaisesRegex(BatchError, "make returned a dict and wrote nothing"):
            self.one_batch(lambda id, writer: {"x": [1]})
        self.assertEqual(list(self.one_batch(lambda id, writer: writer.empty("x", 1, "int8"))), ["x"])
        self.assertEqual(self.one_batch(lambda id, writer: None), {})

    def test_no_worker_and_a_wrong_one_are_errors(self) -> None:
        for error, loader in ((NoWorkerError, self.loader(no_worker_timeout=0.05)),
                              (DatasetMismatchError, self.loader(self.worker(dataset="a"), dataset="b"))):
            with self.assertRaises(error):
                len(loader)
            with self.assertRaises(error):
                next(loader.epoch(0))

    def test_a_key_admits_only_loaders_that_have_it(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            key_file = Path(folder) / "key"
            key_file.write_text("k" * 32 + "\n")
            worker = self.worker(batches=2, key_file=key_file)
            self.assertEqual(indices(self.loader(worker, key_file=key_file).epoch(0)), [0, 1])
        with self.assertRaisesRegex(Error, "this end has none"):
            len(self.loader(worker))
        self.eventually(lambda: "it has no key" in worker.last_refusal)

    def test_bad_options_are_named(self) -> None:
        cases: dict[str, Any] = {"memory": "disk", "order": "any", "on_error": "hide", "rank": 1}
        for name, value in cases.items():
            with self.subTest(name), self.assertRaisesRegex((ValueError, Error), f"{name} must be"):
                Loader([], **{name: value})

    def test_other_threads_run_while_a_loader_and_a_worker_wait(self) -> None:
        # No waiting thread has a reason to come back to Python, so one that kept the GIL would stop this one.
        for name in ("loader", "worker"):
            patch = mock.patch(f"headrace_feed.{name}.POLL_S", LIMIT_S)
            patch.start()
            self.addCleanup(patch.stop)
        go = threading.Event()

        def make(id: BatchId, writer: BatchWriter) -> None:
            go.wait(LIMIT_S)
            numbered(id, writer)

        start = time.monotonic()
        loader = self.loader(self.worker(make, 1))
        with ThreadPoolExecutor(1) as other:
            taken = other.submit(indices, loader.epoch(0))
            self.eventually(lambda: loader.stats().stall_seconds > 0.1)
            self.assertFalse(taken.done())
            go.set()
            self.assertEqual(taken.result(), [0])
        self.assertLess(time.monotonic() - start, LIMIT_S / 2)

    def test_another_thread_may_save_and_close_a_waiting_loader(self) -> None:
        loader = self.loader()
        with ThreadPoolExecutor(1) as other:
            taken = other.submit(indices, loader.epoch(6))
            self.eventually(lambda: loader.stats().stall_seconds > 0)
            self.assertIn(" epoch=6 ", loader.state())
            loader.close()
            with self.assertRaisesRegex(Error, "closed"):
                taken.result()

    def test_the_rank_is_read_from_the_environment(self) -> None:
        with mock.patch.dict(os.environ, RANK="2", WORLD_SIZE="3"):
            self.assertEqual(rank_from_environment(), (2, 3))
        with mock.patch.dict(os.environ, RANK="3", WORLD_SIZE="3"), self.assertRaisesRegex(Error, "RANK"):
            rank_from_environment()

    def test_a_permutation_shuffles(self) -> None:
        order = Permutation(100, seed=1)
        self.assertEqual(sorted(order[:]), list(range(len(order))))
        self.assertNotEqual(order[:], Permutation(100, seed=1, epoch=1)[:])
        self.assertEqual(order[98:200], [order[98], order[-1]])
        with self.assertRaises(IndexError):
            order[100]
