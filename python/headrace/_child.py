"""A process that cannot outlive the one that starts it."""
from __future__ import annotations

import fcntl
import os
import signal
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM}

#: A forked child closes these ends of pipes, or its copies would hide that the parent has closed them.
parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_parent_ends() -> None:
    for end in list(parent_ends):
        end.close()


os.register_at_fork(after_in_child=_close_parent_ends)


class Child:
    """Runs `target(*arguments)` in a new process."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        lifeline_end, self._lifeline = context.Pipe(duplex=False)
        parent_ends.add(self._lifeline)
        with lifeline_end:
            self.process = context.Process(target=_main, args=(lifeline_end, target, arguments), daemon=True)
            self.process.start()

    def describe_exit(self, wait: float = 0) -> str | None:
        """Gives None if it still runs after that many seconds."""
        if wait:
            self.process.join(wait)
        code = self.process.exitcode
        if code is None:
            return None
        if code >= 0:
            return f"exited with exit code {code}"
        return f"was killed by signal: {signal.strsignal(-code)}"

    def is_stopped(self) -> bool:
        """It does not ask waitid, since a fork server's child is not this process's."""
        try:
            with open(f"/proc/{self.process.pid}/stat", "rb") as stat:
                return stat.read().rpartition(b")")[2].startswith(b" T")
        except OSError:
            return False

    def kill(self) -> None:
        self.process.kill()
        self._lifeline.close()
        # One that is stuck in the kernel, as on a dead file server, is left to end when it can.
        self.process.join(1)


class UninterruptibleChild(Child):
    """Ctrl-C does nothing to it, since its parent decides when it ends."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        # A forked child must not run its parent's handlers before it has set its own.
        forks = context.get_start_method() == "fork"
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS if forks else ())
        try:
            super().__init__(context, _run_uninterruptibly, target, arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _main(lifeline: Connection, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    # The kernel sends SIGKILL when the pipe's other end closes, even to a process that hangs or is stopped.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if not lifeline.poll():
        target(*arguments)


def _run_uninterruptibly(target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
    target(*arguments)
