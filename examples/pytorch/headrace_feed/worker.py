"""The worker's side."""
from __future__ import annotations

import atexit
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable

import _headrace_feed as native

from .batch import BatchId
from .loader import POLL_S
from .writer import BatchWriter

Make = Callable[[BatchId, BatchWriter], object]

# How long an exiting interpreter waits for batches that are being made.
EXIT_GRACE_S = 1.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


class Worker:
    """Listens at once, and makes batches for any number of trainers with make(id, writer).

    `batches` counts an epoch's for all ranks together. `pool_bytes` caps the batches being made or sent,
    and BatchWriter.empty may use as much again; memory is taken only as needed. To listen beyond loopback
    needs a `key_file`, whose key the loaders must have too, or `trust_network`, which lets anyone connect.
    Raises Error if it cannot listen. Any thread may use it, and leaving a `with` block stops it.
    """

    def __init__(self, address: str = "127.0.0.1:0", *, batches: int, dataset: str = "",
                 pool_bytes: int = 2 << 30, trust_network: bool = False,
                 key_file: str | os.PathLike[str] | None = None) -> None:
        self._native = native.Worker(address, dataset, batches, pool_bytes, trust_network,
                                     None if key_file is None else os.fspath(key_file))
        self._threads: list[threading.Thread] = []
        _workers.add(self)

    @property
    def address(self) -> str:
        """With the real port."""
        return self._native.address()

    @property
    def last_refusal(self) -> str:
        """Who was last turned away and why, as for a wrong key. Empty if nobody was."""
        return self._native.last_refusal()

    def run(self, make: Make) -> None:
        """Makes batches on this thread until stop().

        An Exception from `make` goes to the trainer. KeyboardInterrupt or SystemExit stops the worker and is
        raised here, and the trainer asks another worker for the batch.
        """
        def callback(id: tuple[int, int, int], writer: native.Writer) -> bytes | None:
            try:
                make(BatchId(*id), BatchWriter(writer))
                writer.finish()
            except Exception as error:
                return _describe(error)
            return None

        try:
            while self._native.run(callback, POLL_S):
                pass
        finally:
            self.stop()

    def start(self, make: Make, threads: int = 1) -> Worker:
        """Calls run() on background threads, which do not keep the interpreter from exiting."""
        for _ in range(threads):
            thread = threading.Thread(target=self.run, args=(make,), name="headrace worker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return self

    def stop(self) -> None:
        """Drops the trainers, and ends each run() after its present batch."""
        self._native.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()


def _describe(error: Exception) -> bytes:
    # The message comes first, since a long text is cut short.
    frames = traceback.format_tb(error.__traceback__)[1:]
    text = "".join(traceback.format_exception_only(type(error), error) + frames)
    return text.rstrip().replace("\0", " ").encode(errors="backslashreplace")


@atexit.register
def _stop_workers() -> None:
    """A callback that is inside another library while that one is torn down could crash."""
    workers = list(_workers)
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + EXIT_GRACE_S
    for worker in workers:
        for thread in worker._threads:
            thread.join(deadline - time.monotonic())
