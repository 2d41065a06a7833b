"""The worker's side."""
from __future__ import annotations

import atexit
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from headrace import _native as native
from headrace._arguments import as_count, as_flag, as_optional_path, as_text, require_callable

from .batch import BatchId
from .loader import POLL_S
from .writer import BatchWriter

Make = Callable[[BatchId, BatchWriter], object]

# How long the end of a `with` block waits for batches that are being made.
STOP_GRACE_S = 5.0
# How long it waits if an exception is leaving it, and how long an exiting interpreter does.
EXIT_GRACE_S = 1.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


class Worker:
    """Listens at once, and makes batches for any number of trainers with make(id, writer).

    `batches` counts an epoch's for all ranks together. `pool_bytes` caps the batches being made or sent,
    and BatchWriter.empty may use as much again; memory is taken only as needed. To listen beyond loopback
    needs a `key_file`, whose key the loaders must have too, or `trust_network`, which lets anyone connect.
    Raises Error if it cannot listen. Any thread may use it, and leaving a `with` block stops it.
    That waits up to 5 s for the threads of start(), or 1 s after an exception; a `make` that takes longer
    goes on in the background, and its batch is dropped.
    """

    def __init__(self, address: str = "127.0.0.1:0", *, batches: int, dataset: str = "",
                 pool_bytes: int = 2 << 30, trust_network: bool = False,
                 key_file: str | os.PathLike[str] | None = None) -> None:
        self._native = native.Worker(
            as_text("address", address), as_text("dataset", dataset), as_count("batches", batches),
            as_count("pool_bytes", pool_bytes), as_flag("trust_network", trust_network),
            as_optional_path("key_file", key_file), False)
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

        KeyboardInterrupt or SystemExit from `make` stops the worker and is raised here, and the trainer asks
        another worker for the batch. Anything else that it raises fails only that batch, as does returning a
        value without writing a tensor.
        """
        require_callable("make", make)

        def callback(id: tuple[int, int, int], inner: native.Writer) -> bytes | None:
            try:
                writer = BatchWriter(inner)
                writer._finish(make(BatchId(*id), writer))
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:
                return _describe(error)
            return None

        try:
            while self._native.run(callback, POLL_S):
                pass
        finally:
            self.stop()

    def start(self, make: Make, threads: int = 1) -> Worker:
        """Calls run() on background threads, which do not keep the interpreter from exiting."""
        require_callable("make", make)
        for _ in range(as_count("threads", threads, 32)):
            thread = threading.Thread(target=self.run, args=(make,), name="headrace worker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return self

    def stop(self) -> None:
        """Drops the trainers, and ends each run() after its present batch."""
        self._native.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, error_type: object = None, *_: object) -> None:
        self.stop()
        self._join(time.monotonic() + (STOP_GRACE_S if error_type is None else EXIT_GRACE_S))

    def _join(self, deadline: float) -> None:
        """A thread that outlasts the deadline holds this worker, and so the memory that it writes to."""
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def _describe(error: BaseException) -> bytes:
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
        worker._join(deadline)
