"""A loader and its workers in one process."""
import faulthandler
import time
import unittest
from collections.abc import Callable
from typing import Any

from headrace_feed import Batch, BatchId, BatchWriter, Loader, Worker
from headrace_feed.worker import Make

LIMIT_S = 60


def numbered(id: BatchId, writer: BatchWriter) -> None:
    writer.empty("index", 4096, "int64")[:] = id.index


class FeedCase(unittest.TestCase):
    def setUp(self) -> None:
        # A hang ends the run with every thread's stack, even if the GIL is held.
        faulthandler.dump_traceback_later(3 * LIMIT_S, exit=True)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)

    def worker(self, make: Make = numbered, batches: int = 8, **options: Any) -> Worker:
        worker = Worker(batches=batches, **options).start(make)
        self.addCleanup(worker.__exit__)
        return worker

    def loader(self, *workers: Worker, **options: Any) -> Loader:
        loader = Loader([worker.address for worker in workers], **options)
        self.addCleanup(loader.close)
        return loader

    def one_batch(self, make: Make, **options: Any) -> Batch:
        return next(self.loader(self.worker(make, 1), **options).epoch(0))

    def eventually(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LIMIT_S
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.005)
