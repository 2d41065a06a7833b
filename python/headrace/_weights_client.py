"""Keeps a subscriber in touch with its publisher, and its values open to the other subscribers.

It all runs on the subscriber's loop thread.
"""
from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from ._engine import Channel, Engine, Error, Listener, TransferError, Window
from ._weights_destination import Destination
from ._weights_fetch import Fetcher
from ._weights_loop import accept_all, first_of
from ._weights_session import Session
from ._weights_tensors import Value

T = TypeVar("T")

_REDIAL_S = 0.1
_REDIAL_BETWEEN_CALLS_S = 1.0
_CHECKS_PER_TIMEOUT = 8
# Dialling again would meet the same refusal.
_REFUSALS = ("wrong_key", "version_mismatch", "not_headrace", "no_transport", "protocol_violation")


class Client:
    def __init__(self, engine: Engine, publisher: str, own_address: str, peer_timeout: float) -> None:
        # The caller's thread sets it when a fetch is whole, and this one clears it before the first write.
        self.version: int | None = None
        self._engine = engine
        self._publisher = publisher
        self._own_address = own_address
        self._peer_timeout = peer_timeout
        self._check_interval = peer_timeout / _CHECKS_PER_TIMEOUT
        self._session: Session | None = None
        self._window: Window | None = None
        self._silent_checks = 0
        self._last_failure: Error | None = None

    async def start(self, listener: Listener | None) -> None:
        self._dialling = asyncio.create_task(self._stay_connected())
        self._counting = asyncio.create_task(self._count_silence())
        if listener is not None:
            self._accepting = asyncio.create_task(accept_all(listener, _hold_open))

    async def wait(self, oldest: int, timeout: float | None) -> int:
        async def wait_in(session: Session) -> int:
            await session.until(lambda: session.status is not None and session.status.next_version > oldest)
            assert session.status is not None
            return session.status.next_version - 1

        return await self._call(wait_in, oldest, timeout)

    async def fetch(self, values: dict[str, Value], oldest: int, timeout: float | None) -> Destination:
        async def fetch_in(session: Session) -> Destination:
            fetcher = Fetcher(self._engine, self._publisher, session, values, self._serve, self._peer_timeout)
            return await fetcher.run(oldest)

        return await self._call(fetch_in, oldest, timeout)

    def stop_serving(self) -> None:
        window, self._window = self._window, None
        if window is not None:
            window.revoke()

    def _serve(self, destination: Destination) -> str:
        self.version = None
        self.stop_serving()
        if not self._own_address or not destination.regions:
            return ""
        self._window = self._engine.expose(destination.regions, "read")
        return self._window.token.hex()

    async def _call(self, action: Callable[[Session], Coroutine[Any, Any, T]], oldest: int,
                    timeout: float | None) -> T:
        if self._dialling.done():
            self._dialling = asyncio.create_task(self._stay_connected())
        outcomes: list[Coroutine[Any, Any, T]] = [self._in_any_session(action), self._watch_for_silence()]
        if timeout is not None:
            outcomes.append(self._time_out(oldest, timeout))
        return await first_of(*outcomes)

    async def _in_any_session(self, action: Callable[[Session], Coroutine[Any, Any, T]]) -> T:
        """Starts afresh in each new session, since a restarted publisher may reuse version numbers."""
        while True:
            self._engine._require_open()
            session = None
            try:
                session = self._open_session()
                return await action(session)
            except Error as error:
                if session is not None and error is not session.failure:
                    raise
                if _is_refusal(error):
                    self._session = None
                    raise
                self._last_failure = error
            await asyncio.sleep(_REDIAL_S)

    async def _stay_connected(self) -> None:
        """Keeps a session between calls, for one that does not wait. After a refusal, a call restarts it."""
        while not self._engine._closed:
            try:
                await self._open_session().until(lambda: False)
            except Error as error:
                if _is_refusal(error):
                    return
                self._last_failure = error
            await asyncio.sleep(min(self._check_interval, _REDIAL_BETWEEN_CALLS_S))

    def _open_session(self) -> Session:
        # A session that was refused between two calls is kept, so that the second call says why.
        failure = None if self._session is None else self._session.failure
        if self._session is None or (failure is not None and not _is_refusal(failure)):
            channel = self._engine.connect(self._publisher)
            self._session = Session(channel, self._own_address, self._peer_timeout, self._on_heard)
        return self._session

    def _on_heard(self) -> None:
        self._silent_checks = 0
        self._last_failure = None

    async def _count_silence(self) -> NoReturn:
        # Counting checks, and not seconds, leaves out the time for which this process was stopped.
        while True:
            await asyncio.sleep(self._check_interval)
            self._silent_checks += 1

    def _require_publisher(self) -> None:
        if self._silent_checks >= _CHECKS_PER_TIMEOUT:
            raise TransferError(f"the publisher at {self._publisher} has not answered for "
                                f"{self._peer_timeout:g} s (peer_timeout){self._cause()}", "peer_lost")

    async def _watch_for_silence(self) -> NoReturn:
        # A publisher that was silent before the call still gets the whole of peer_timeout to come back.
        for _ in range(_CHECKS_PER_TIMEOUT):
            await asyncio.sleep(self._check_interval)
        while True:
            self._require_publisher()
            await asyncio.sleep(self._check_interval)

    async def _time_out(self, oldest: int, timeout: float) -> NoReturn:
        await asyncio.sleep(timeout)
        self._require_publisher()
        wanted = f"no version newer than {oldest - 1}" if oldest else "no version"
        raise TimeoutError(f"{wanted} has come from {self._publisher} after {timeout:g} s{self._cause()}")

    def _cause(self) -> str:
        return "" if self._last_failure is None else f": {self._last_failure}"


def _is_refusal(error: Error) -> bool:
    return getattr(error, "code", None) in _REFUSALS


async def _hold_open(channel: Channel) -> None:
    """The engine serves a child's reads. A child sends no message, so the receive ends when it closes."""
    with contextlib.closing(channel):
        await channel.recv(into=bytearray())
