"""Keeps the processes of `headrace worker` running, and drains them when it is told to end."""
from __future__ import annotations

import logging
import mmap
import multiprocessing
import signal
import time
from collections.abc import Callable

from ._child import UninterruptibleChild

_log = logging.getLogger("headrace")

#: A drain gives up on its trainers after this long. Kubernetes allows 30 s by default.
DRAIN_LIMIT_S = 20
# A process has this much longer to exit.
_EXIT_GRACE_S = 3
_POLL_S = 0.05
# A process that is stopped for this long is frozen. Its trainers have given it up by then.
_FROZEN_S = 5
# After a shorter life than this, each further start waits twice as long as the last, within these bounds.
_SHORT_LIFE_S = 10
_SHORTEST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2
# The command ends if a process dies this often in a row before it listens. A batch that kills processes is
# not counted, since it is one trainer's, and that trainer gives it up.
_MAX_FAILED_STARTS = 5


class StartError(Exception):
    """A process cannot be brought to listen."""


class Pulse:
    """A process reports to the supervisor through this memory, which they share."""

    _LISTENING, _BEAT = range(2)

    def __init__(self) -> None:
        self._flags = mmap.mmap(-1, 2)

    def on_listening(self) -> None:
        self._flags[self._LISTENING] = 1

    def beat(self) -> None:
        """Says that the process is idle, or has just finished a batch."""
        self._flags[self._BEAT] = 1

    def has_listened(self) -> bool:
        return bool(self._flags[self._LISTENING])

    def take_beat(self) -> bool:
        """Says whether there has been a beat since the last call."""
        if not self._flags[self._BEAT]:
            return False
        self._flags[self._BEAT] = 0
        return True


#: It runs in a forked process, given that one's number. It returns once SIGTERM has drained it.
Serve = Callable[[int, Pulse], None]


class _Life:
    """This is one process, from its start to its end. Its times count only while the supervisor runs."""

    def __init__(self, serve: Serve, number: int) -> None:
        self.pulse = Pulse()
        self.child = UninterruptibleChild(multiprocessing.get_context("fork"), serve, number, self.pulse)
        self.age = 0.0
        self._stopped_for = 0.0
        self._silent_for = 0.0

    def find_fault(self, elapsed: float, batch_timeout: float) -> str | None:
        if ending := self.child.describe_exit():
            return ending
        self.age += elapsed
        self._stopped_for = self._stopped_for + elapsed if self.child.is_stopped() else 0
        self._silent_for = 0 if self.pulse.take_beat() else self._silent_for + elapsed
        if self._stopped_for > _FROZEN_S:
            return f"was frozen for {_FROZEN_S} s"
        # As in torch, worker_init_fn may take any time.
        if self.pulse.has_listened() and self._silent_for > batch_timeout:
            return f"was stuck on a batch for {batch_timeout:g} s (--batch-timeout)"
        return None


class _Slot:
    """Holds the successive processes of one port."""

    def __init__(self, number: int) -> None:
        self.number = number
        #: It is None during the pause before a start.
        self.life: _Life | None = None
        self.start_at = 0.0
        self.failed_starts = 0
        self._next_pause = 0.0

    def is_listening(self) -> bool:
        return self.life is not None and self.life.pulse.has_listened()

    def end_life(self) -> None:
        assert self.life is not None
        self.life.child.kill()
        self.failed_starts = 0 if self.is_listening() else self.failed_starts + 1
        pause = self._next_pause if self.life.age < _SHORT_LIFE_S else 0
        self._next_pause = min(max(2 * pause, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self.start_at = time.monotonic() + pause
        self.life = None


class Supervisor:
    """It takes over SIGTERM and SIGINT, so it belongs to the main thread."""

    def __init__(self, serve: Serve, processes: int, batch_timeout: float) -> None:
        self._serve = serve
        self._batch_timeout = batch_timeout
        self._slots = [_Slot(number) for number in range(processes)]
        self._signals: list[int] = []
        self._last_round = time.monotonic()

    def run(self, on_listening: Callable[[], None]) -> int:
        """Gives the command's exit status. No process is left, even if it raises StartError."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda received, frame: self._signals.append(received))
        try:
            while not self._signals and not all(slot.is_listening() for slot in self._slots):
                self._run_round(max_failed_starts=1)
            if not self._signals:
                on_listening()
            while not self._signals:
                self._run_round(_MAX_FAILED_STARTS)
        finally:
            self._drain()
        return 128 + self._signals[1] if len(self._signals) > 1 else 0

    def _run_round(self, max_failed_starts: int) -> None:
        now = time.monotonic()
        # A longer gap means that the whole command was stopped, for which no process is to blame.
        elapsed = min(now - self._last_round, 10 * _POLL_S)
        self._last_round = now
        for slot in self._slots:
            if slot.life is not None and (fault := slot.life.find_fault(elapsed, self._batch_timeout)):
                text = f"process {slot.number} (pid {slot.life.child.process.pid}) {fault}"
                slot.end_life()
                if slot.failed_starts >= max_failed_starts:
                    repeats = f", {slot.failed_starts} times in a row" if slot.failed_starts > 1 else ""
                    raise StartError(f"{text} before it listened{repeats}")
                _log.warning("%s, and is being replaced", text)
            if slot.life is None and time.monotonic() >= slot.start_at:
                slot.life = _Life(self._serve, slot.number)
        time.sleep(_POLL_S)

    def _drain(self) -> None:
        children = [slot.life.child for slot in self._slots if slot.life is not None]
        for child in children:
            child.process.terminate()
        if self._signals:
            _log.warning("draining; a second signal ends it at once")
        deadline = time.monotonic() + DRAIN_LIMIT_S + _EXIT_GRACE_S
        while (any(child.process.is_alive() for child in children) and len(self._signals) < 2
               and time.monotonic() < deadline):
            time.sleep(_POLL_S)
        for child in children:
            if child.process.is_alive():
                _log.warning("pid %d has not finished, and is being killed", child.process.pid)
            child.kill()
