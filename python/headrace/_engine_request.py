"""Requests: waiting for them, awaiting them, and what becomes of one that the program drops."""
from __future__ import annotations

import contextlib
import enum
import errno
import math
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._arguments import as_seconds
from ._engine_errors import TransferError

if TYPE_CHECKING:
    from ._engine_channel import Channel
    from ._engine_lists import PieceList

# A native wait lasts at most this long, so that signal handlers run in between.
POLL_S = 0.05


def wait_slices(timeout: float | None) -> Iterator[float]:
    """Cuts a timeout into short waits. There is at least one."""
    left = math.inf if timeout is None else as_seconds("timeout", timeout)
    deadline = time.monotonic() + left
    yield min(left, POLL_S)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, POLL_S)


class Result(NamedTuple):
    """What a request did: the bytes moved, a message's tag, and the message of a `recv` with no `into`."""

    size: int
    tag: int
    data: bytes | None


class Interest(enum.Enum):
    """How far the program has come in learning that a request has ended."""

    NEVER_ASKED = enum.auto()
    # A wait is in progress, or has ended by a timeout, by Ctrl-C or with its task.
    ASKED = enum.auto()
    # `wait`, `await`, `done` or `cancel` has told the program.
    TOLD = enum.auto()


class Request:
    """One operation on a channel. Any thread may wait for it, await it or cancel it.

    It keeps its memory alive until it ends. If it is dropped it goes on, and warns if it then fails.
    """

    __slots__ = ("__weakref__", "_call", "_callbacks", "_channel", "_interest", "_native")

    def __init__(self, channel: Channel, call: str, native: _native.EngineRequest) -> None:
        self._channel = channel
        self._call = call
        self._callbacks: list[Callable[[], object]] = []
        self._interest = Interest.NEVER_ASKED
        self._native = native

    def done(self) -> bool:
        """Whether it has ended, in any way. It never blocks."""
        self._channel._engine._require_own_process()
        ended = self._native.done()
        if ended:
            self._tell()
        return ended

    def wait(self, timeout: float | None = None) -> Result:
        """Gives the result, or raises TransferError. After TimeoutError or Ctrl-C it is still running."""
        try:
            self._ask()
            for seconds in wait_slices(timeout):
                if self._native.wait(seconds):
                    return self._take()
            raise TimeoutError(f"{self._call} has not ended after {timeout} s, and is still running")
        finally:
            # A traceback must not keep a receive that the program has dropped, since that takes a message.
            del self

    def cancel(self) -> bool:
        """Ends the request. False means that it ended by itself first, and `wait` tells how.

        A transfer that has begun gets the engine's `cancel_grace` to finish, and then its channel aborts.
        """
        self._channel._engine._require_own_process()
        was_running = self._native.cancel()
        self._tell()
        error = self._native.error()
        return error == "cancelled" or (was_running and error == "aborted")

    def __await__(self) -> Generator[Any, None, Result]:
        # A program that awaits has imported it already, and others should not pay for that.
        import asyncio

        self._ask()
        if not self._native.done():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake() -> None:
                # The loop may have been closed since.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(ended.set)

            self._when_ended(wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self._cancel_with_task()
                raise
        return self._take()

    def __repr__(self) -> str:
        return f"<headrace.Request {self._call}>"

    def __del__(self) -> None:
        # Ctrl-C may have ended __init__ early.
        if not hasattr(self, "_native") or self._interest is Interest.TOLD:
            return
        if not self._channel._engine._forked:
            self._drop()

    def _drop(self) -> None:
        if self._interest is Interest.NEVER_ASKED:
            self._when_ended(self._warn_of_failure)
        else:
            self._when_ended(lambda: None)

    def _cancel_with_task(self) -> None:
        self.cancel()

    def _ask(self) -> None:
        self._channel._engine._require_own_process()
        if self._interest is Interest.NEVER_ASKED:
            self._interest = Interest.ASKED

    def _tell(self) -> None:
        self._interest = Interest.TOLD

    def _take(self) -> Result:
        if self._native.error() is not None:
            self._tell()
            raise self._failure()
        result = Result(*self._native.result())
        self._tell()
        return result

    def _failure(self) -> TransferError:
        error = self._native.error()
        code = error if isinstance(error, str) else errno.errorcode.get(error or 0, "unknown")
        return self._explain(code)

    def _explain(self, code: str) -> TransferError:
        reason = self._channel._reason()
        text = f"{self._call} failed: {self._native.cause()}"
        return TransferError(f"{text} ({reason})" if reason else text, code)

    def _warn_of_failure(self) -> None:
        if self._native.error() not in (None, "cancelled"):
            warnings.warn(f"a request that nobody waited for has failed: {self._failure()}", RuntimeWarning)

    def _when_ended(self, callback: Callable[[], object]) -> None:
        """Keeps the request until it ends, and then calls back, on this thread or the completion thread."""
        self._callbacks.append(callback)
        if self._native.done():
            self._run_callbacks()
        else:
            self._channel._engine._completions.watch(self._native, self._run_callbacks)

    def _run_callbacks(self) -> None:
        # It takes no lock, since a finaliser may call it while the same thread holds one.
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()


class WindowAccess(Request):
    """A read or a write. It keeps what it takes to say why it was refused."""

    __slots__ = ("_fault", "_is_list", "_token")

    def __init__(self, channel: Channel, call: str, native: _native.EngineRequest, token: bytes,
                 pieces: PieceList | None = None) -> None:
        self._token = token
        # The list itself would keep its memory past the request's end.
        self._is_list = pieces is not None
        self._fault = None if pieces is None else pieces._fault
        super().__init__(channel, call, native)

    def _explain(self, code: str) -> TransferError:
        piece = self._native.piece() if self._is_list else None
        if code == "out_of_range" and self._fault is not None and piece == self._fault[0]:
            cause = self._fault[1]
        elif code == "out_of_range":
            cause = f"it passes the end of the window, which has {_native.window_size(self._token)} bytes"
        elif code == "stale_window":
            cause = "the window is revoked, was dropped by its owner, or is not open to this channel"
        elif code in ("access_denied", "wrong_memory"):
            cause = self._native.cause()
        else:
            return super()._explain(code)
        where = "" if piece is None else f" at piece {piece}"
        return TransferError(f"{self._call} was refused{where}: {cause}", code, piece)
