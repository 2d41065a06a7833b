"""The worker processes that a trainer starts for itself."""
from __future__ import annotations

import contextlib
import gc
import importlib
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from . import _native, _serving
from ._child import Child, parent_ends
from ._recipe import Recipe
from ._seeding import EpochSeeds

# A worker that waits for requests runs its signal handlers this often.
_POLL_S = 0.1


class Launch(NamedTuple):
    """All of a trainer's workers are started with this."""

    recipe: Recipe
    places: int
    seeds: EpochSeeds
    ranks: tuple[int, int]
    dataset_name: str
    secret: str | None
    key_file: bytes | None
    trusted: bool


class WorkerProcess(Child):
    """The trainer's handle on one worker."""

    def __init__(self, context: Any, launch: Launch, place: int) -> None:
        self.place = place
        #: It is None until the worker listens.
        self.address: str | None = None
        self.listening_since = 0.0
        self.checks_stopped = 0
        self._report, report_end = context.Pipe(duplex=False)
        stop_end, self._stop = context.Pipe(duplex=False)
        parent_ends.update((self._report, self._stop))
        with report_end, stop_end:
            super().__init__(context, _main, launch, place, report_end, stop_end)

    def announce(self, on_listening: Callable[[str, int], None]) -> None:
        """Calls back from another thread, so that prefetching starts while the trainer does other things."""
        def wait() -> None:
            # The worker may die first.
            with self._report, contextlib.suppress(EOFError):
                address = self._report.recv_bytes().decode()
                self.listening_since = time.monotonic()
                self.address = address
                on_listening(address, self.place)

        threading.Thread(target=wait, name="headrace worker start", daemon=True).start()

    def ask_to_stop(self) -> None:
        self._stop.close()

    def end(self, deadline: float = 0) -> None:
        """Kills it unless it has exited by then."""
        try:
            self.process.join(max(0, deadline - time.monotonic()))
        finally:
            self._stop.close()
            self.kill()


def _main(launch: Launch, place: int, report: Connection, stop: Connection) -> None:
    # The collector would write to every page that is shared with the trainer.
    gc.freeze()
    with contextlib.suppress(KeyboardInterrupt):
        torch.utils.data._utils.signal_handling._set_worker_signal_handlers()
        _serving.prepare_process()
        maker = _serving.Maker(launch.recipe, f"in DataLoader worker process {place}", launch.trusted)
        maker.set_up(place, launch.places, launch.seeds, launch.ranks)
        worker = _native.RequestWorker("127.0.0.1:0", dataset=launch.dataset_name, secret=launch.secret,
                                       key_file=launch.key_file, trust_network=False, local=True)
        with report, contextlib.suppress(BrokenPipeError):
            report.send_bytes(worker.address().encode())
        # The first batch needs this, and it is slow, so it runs while the trainer connects.
        importlib.import_module("numpy.random")
        threading.Thread(target=_stop_when_asked, args=(stop, worker.stop), daemon=True).start()
        while worker.run(maker, _POLL_S):
            pass


def _stop_when_asked(stop: Connection, stop_worker: Callable[[], None]) -> None:
    stop.poll(None)
    stop_worker()
