"""The worker processes that a trainer starts for itself."""
from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from . import _native, _serving
from ._recipe import Recipe
from ._seeding import EpochSeeds

# A worker that waits for requests runs its signal handlers this often.
_POLL_S = 0.1

# A forked child closes these, or its copies would keep workers alive after their trainer.
_trainer_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_trainer_ends() -> None:
    for end in list(_trainer_ends):
        end.close()


os.register_at_fork(after_in_child=_close_trainer_ends)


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


class WorkerProcess:
    """The trainer's handle on one worker."""

    def __init__(self, context: Any, launch: Launch, place: int) -> None:
        self.place = place
        #: It is None until the worker listens.
        self.address: str | None = None
        self.listening_since = 0.0
        self._report, report_end = context.Pipe(duplex=False)
        stop_end, self._stop = context.Pipe(duplex=False)
        lifeline_end, self._lifeline = context.Pipe(duplex=False)
        _trainer_ends.update((self._report, self._stop, self._lifeline))
        with report_end, stop_end, lifeline_end:
            self._process = context.Process(target=_main, daemon=True,
                                            args=(launch, place, report_end, stop_end, lifeline_end))
            self._process.start()
        self.pid: int = self._process.pid

    def announce(self, on_listening: Callable[[str, int], None]) -> None:
        """Calls back from another thread, so that prefetching starts while the trainer does other things."""
        def wait() -> None:
            # The worker may die first, or its loader be closed.
            with self._report, contextlib.suppress(EOFError, RuntimeError):
                address = self._report.recv_bytes().decode()
                self.listening_since = time.monotonic()
                self.address = address
                on_listening(address, self.place)

        threading.Thread(target=wait, name="headrace worker start", daemon=True).start()

    def describe_exit(self, wait: float = 0) -> str | None:
        """Gives None if it still runs after that many seconds."""
        if wait:
            self._process.join(wait)
        code = self._process.exitcode
        if code is None:
            return None
        if code >= 0:
            return f"exited unexpectedly with exit code {code}"
        return f"was killed by signal: {signal.strsignal(-code)}"

    def ask_to_stop(self) -> None:
        self._stop.close()

    def end(self, deadline: float = 0) -> None:
        """Kills it unless it has exited by then."""
        try:
            self._process.join(max(0, deadline - time.monotonic()))
        finally:
            self._process.kill()
            self._stop.close()
            self._lifeline.close()
        # One that is stuck in the kernel, as on a dead file server, is left to end when it can.
        self._process.join(1)


def _main(launch: Launch, place: int, report: Connection, stop: Connection, lifeline: Connection) -> None:
    # The collector would write to every page that is shared with the trainer.
    gc.freeze()
    with contextlib.suppress(KeyboardInterrupt):
        _die_with_trainer(lifeline)
        torch.utils.data._utils.signal_handling._set_worker_signal_handlers()
        _serving.prepare_process()
        maker = _serving.Maker(launch.recipe, f"in DataLoader worker process {place}", launch.trusted)
        maker.set_up(place, launch.places, launch.seeds, launch.ranks)
        worker = _native.RequestWorker("127.0.0.1:0", dataset=launch.dataset_name, secret=launch.secret,
                                       key_file=launch.key_file, trust_network=False, local=True)
        with report, contextlib.suppress(BrokenPipeError):
            report.send_bytes(worker.address().encode())
        threading.Thread(target=_stop_when_asked, args=(stop, worker.stop), daemon=True).start()
        while worker.run(maker, _POLL_S):
            pass


def _stop_when_asked(stop: Connection, stop_worker: Callable[[], None]) -> None:
    stop.poll(None)
    stop_worker()


def _die_with_trainer(lifeline: Connection) -> None:
    """The kernel sends SIGKILL when the pipe's other end closes, even to a worker that hangs."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(0)
