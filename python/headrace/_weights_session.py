"""A subscriber's connection to its publisher. It runs on the subscriber's loop thread."""
from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from ._engine import Channel, TransferError
from ._weights_loop import first_of
from ._weights_protocol import (Connection, Fetch, FetchEnded, Hello, Manifest, Message, Order, Ping,
                                Progress, Status, violation)

# On a fast link this spares the publisher a message for each chunk.
_PROGRESS_INTERVAL_S = 0.004


class Session:
    """Holds the publisher's latest word, and tells it that this process is running."""

    def __init__(self, channel: Channel, own_address: str, peer_timeout: float,
                 on_heard: Callable[[], None]) -> None:
        self.status: Status | None = None
        self.manifest: Manifest | None = None
        # It is for the fetch in progress, and of the version that `manifest` had when it came.
        self.order: Order | None = None
        self.failure: TransferError | None = None
        self._peer_timeout = peer_timeout
        self._on_heard = on_heard
        self._fetches = 0
        self._changed = asyncio.Event()
        self._outbox: deque[Message] = deque([Hello(own_address)])
        self._has_mail = asyncio.Event()
        self._task = asyncio.create_task(self._run(channel))

    def begin_fetch(self, oldest: int) -> None:
        self._fetches += 1
        self.order = None
        self.post(Fetch(self._fetches, oldest))

    def end_fetch(self) -> None:
        self.post(FetchEnded())

    def post(self, message: Message) -> None:
        if isinstance(message, Progress) and self._outbox and isinstance(self._outbox[-1], Progress):
            self._outbox.pop()
        self._outbox.append(message)
        self._has_mail.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises the session's failure, if that comes first."""
        while self.failure is not None or not condition():
            await self.next_message()

    async def next_message(self) -> None:
        """Raises the session's failure, if there will be none."""
        if self.failure is not None:
            raise self.failure
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _run(self, channel: Channel) -> None:
        try:
            with contextlib.closing(Connection(channel)) as connection:
                await first_of(self._listen(connection), self._tell(connection), self._ping())
        except TransferError as error:
            self.failure = error
            self._notify()

    async def _listen(self, connection: Connection) -> NoReturn:
        while True:
            self._apply(await connection.receive())
            self._on_heard()
            self._notify()

    def _apply(self, message: Message) -> None:
        match message:
            case Status() if message.peer_timeout_ms > 0:
                self.status = message
            case Manifest():
                self.manifest = message
                self.order = None
            case Order() if self.status and self.manifest and message.version == self.manifest.version:
                if message.fetch == self._fetches:
                    self.order = message
            case _:
                raise violation(message)

    async def _tell(self, connection: Connection) -> NoReturn:
        while True:
            self._has_mail.clear()
            while self._outbox:
                message = self._outbox.popleft()
                await connection.send(message)
                if isinstance(message, Progress):
                    await asyncio.sleep(_PROGRESS_INTERVAL_S)
            await self._has_mail.wait()

    async def _ping(self) -> NoReturn:
        await self.until(lambda: self.status is not None)
        assert self.status is not None
        interval = min(self._peer_timeout, self.status.peer_timeout_ms / 1000) / 4
        while True:
            await asyncio.sleep(interval)
            # Only a ping is answered, so other messages do not make it needless.
            if not any(isinstance(message, Ping) for message in self._outbox):
                self.post(Ping())
