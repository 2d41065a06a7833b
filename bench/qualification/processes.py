"""Child processes that cannot outstay their time, nor outlive this process."""
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

PR_SET_PDEATHSIG = 1
POLL_S = 0.01
GRACE_S = 2
MOST_OUTPUT = 1 << 20

prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class Ending:
    command: str
    # Negative for a signal. None if the process had to be stopped.
    status: int | None
    output: str


def read_end(file: IO[bytes]) -> str:
    # The child shares the file's offset, so this must not move it.
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), MOST_OUTPUT, max(0, size - MOST_OUTPUT)).decode(errors="replace")


class Process:
    """Leads a process group of its own. Its output goes to a file, so it never waits for a reader."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        self.command = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
        self._file = tempfile.TemporaryFile("a+b")
        # With this variable, a test that cannot run would count as a failure.
        inherited = {name: value for name, value in os.environ.items() if name != "HEADRACE_NO_SKIPS"}
        self._child = subprocess.Popen(
            words, env=inherited | dict(variables), stdin=subprocess.PIPE, bufsize=0, stdout=self._file,
            stderr=self._file, start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)))

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGKILL)
        # A process that is stuck in a driver does not die, and must not hold up the run.
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(GRACE_S)
        assert self._child.stdin
        self._child.stdin.close()
        self._file.close()

    def output(self) -> str:
        return read_end(self._file)

    def nudge(self) -> None:
        """Writes a byte to its standard input."""
        assert self._child.stdin
        with suppress(BrokenPipeError):
            self._child.stdin.write(b"\n")

    def wait(self, deadline: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Waits for its end, the deadline or `until`, and tells whether `until` held."""
        while not until():
            if self._status() is not None or time.monotonic() >= deadline:
                return until()
            time.sleep(POLL_S)
        return True

    def finish(self, deadline: float) -> Ending:
        self.wait(deadline)
        if (status := self._status()) is not None:
            return Ending(self.command, status, self.output())
        threads = self._threads()
        # At this signal Catch2 names the case that was running.
        self._signal(signal.SIGTERM)
        self.wait(time.monotonic() + GRACE_S)
        return Ending(self.command, None, f"{self.output()}\nIts threads, when it was stopped: {threads}")

    def _status(self) -> int | None:
        # It is not reaped before the end, so that no other process can take the number of its group.
        ended = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def _threads(self) -> str:
        places = []
        for task in sorted(Path(f"/proc/{self._child.pid}/task").glob("*"))[:16]:
            with suppress(OSError):
                call = (task / "wchan").read_text()
                name = (task / "comm").read_text().strip()
                places.append(f"{name} {'ran' if call == '0' else 'in ' + call}")
        return ", ".join(places)


def run(words: Sequence[str], variables: Mapping[str, str], deadline: float) -> Ending:
    """Throws OSError if the program cannot be started."""
    with Process(words, variables) as process:
        return process.finish(deadline)
