"""A process that cannot outlive the one that starts it."""
from __future__ import annotations

import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from ._processes import _die_with_trainer, _trainer_ends

_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Child:
    """Runs `target(*arguments)`. Ctrl-C does nothing to it, since its parent decides when it ends."""

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        lifeline_end, self._lifeline = context.Pipe(duplex=False)
        _trainer_ends.add(self._lifeline)
        self.process = context.Process(target=_main, args=(lifeline_end, target, arguments), daemon=True)
        # A forked child must not run its parent's handlers before it has set its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS if _forks(context) else ())
        try:
            self.process.start()
        finally:
            lifeline_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def describe_exit(self) -> str | None:
        """Gives None while it runs."""
        code = self.process.exitcode
        if code is None:
            return None
        if code >= 0:
            return f"exited with exit code {code}"
        return f"was killed by signal: {signal.strsignal(-code)}"

    def kill(self) -> None:
        self.process.kill()
        self._lifeline.close()
        # One that is stuck in the kernel, as on a dead file server, is left to end when it can.
        self.process.join(1)


def _forks(context: Any) -> bool:
    return bool(context.get_start_method() == "fork")


def _main(lifeline: Connection, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    _die_with_trainer(lifeline)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
    target(*arguments)
