"""The publisher's end of its subscribers' sessions. It all runs on the publisher's loop thread.

It decides nothing: it tells the Distribution what happens, and sends the orders that come of it.
"""
from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from . import _native
from ._engine import Channel, Listener, TransferError
from ._weights_loop import accept_all, first_of
from ._weights_protocol import (Altered, Connection, Fetch, FetchEnded, Hello, Message, Order, Ping, Progress,
                                Status, Unreachable, violation)

_SOURCE = 0


@dataclass(frozen=True)
class PublisherStats:
    """docs/weights.md describes each."""

    subscribers: int
    bytes_sent: int
    repairs: dict[str, int]


class Published(NamedTuple):
    version: int
    chunks: int
    manifest: bytes
    token: str


@dataclass
class _Session:
    """What is yet to be sent is state and not a queue, so nothing piles up for a stopped subscriber."""

    id: int
    address: str
    token: str = ""
    fetch: int = 0
    is_owed_status: bool = True
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class _RunningClock:
    """Skips the time for which this process was stopped, since subscribers could not be heard then."""

    def __init__(self, longest_step: float) -> None:
        self._longest_step = longest_step
        self._last = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        current = time.monotonic()
        self._now += min(current - self._last, self._longest_step)
        self._last = current
        return self._now


class Coordinator:
    def __init__(self, peer_timeout: float) -> None:
        self._peer_timeout = peer_timeout
        self._policy = _native.Distribution(peer_timeout)
        self._clock = _RunningClock(peer_timeout / 4)
        self._ids = itertools.count(_SOURCE + 1)
        self._sessions: dict[int, _Session] = {}
        # By the number of the snapshot that holds each.
        self._published: dict[int, Published] = {}
        self._next_version = 0
        self._channels: set[Channel] = set()
        self._bytes_sent_earlier = 0

    async def start(self, listener: Listener) -> None:
        self._tasks = [asyncio.create_task(accept_all(listener, self._handle)),
                       asyncio.create_task(self._plan_regularly())]

    async def withdraw_snapshot(self) -> int:
        snapshot = self._policy.withdraw_snapshot()
        self._published.pop(snapshot, None)
        return snapshot

    async def announce(self, snapshot: int, published: Published) -> None:
        self._published[snapshot] = published
        self._next_version = published.version + 1
        self._policy.on_published(published.version, published.chunks)
        for session in self._sessions.values():
            session.is_owed_status = True
            session.has_news.set()
        self._plan()

    async def stats(self) -> PublisherStats:
        sent = self._bytes_sent_earlier + sum(channel.stats().bytes_sent for channel in self._channels)
        return PublisherStats(len(self._sessions), sent, self._policy.repairs())

    def _plan(self) -> None:
        for subscriber in self._policy.plan(self._clock.now()):
            self._sessions[subscriber].has_news.set()

    async def _plan_regularly(self) -> None:
        while True:
            await asyncio.sleep(self._peer_timeout / 8)
            self._plan()

    async def _handle(self, channel: Channel) -> None:
        """A channel that only reads a snapshot sends no message, and the engine serves it until it closes."""
        self._channels.add(channel)
        try:
            with contextlib.closing(Connection(channel)) as connection:
                await self._serve(connection, await self._hello(connection))
        finally:
            self._channels.remove(channel)
            self._bytes_sent_earlier += channel.stats().bytes_sent

    async def _hello(self, connection: Connection) -> Hello:
        try:
            message = await connection.receive()
        except TransferError as error:
            if error.code == "version_mismatch":
                # Any message tells the peer this end's version.
                await connection.send(self._status())
            raise
        if not isinstance(message, Hello):
            raise violation(message)
        return message

    async def _serve(self, connection: Connection, hello: Hello) -> None:
        session = _Session(next(self._ids), hello.address)
        self._sessions[session.id] = session
        self._policy.on_joined(session.id, bool(hello.address), self._clock.now())
        try:
            await first_of(self._listen(connection, session), self._tell(connection, session))
        finally:
            self._policy.on_left(session.id)
            del self._sessions[session.id]
            self._plan()

    async def _listen(self, connection: Connection, session: _Session) -> None:
        while True:
            self._apply(session, await connection.receive())
            self._plan()

    def _apply(self, session: _Session, message: Message) -> None:
        now = self._clock.now()
        self._policy.on_heard(session.id, now)
        match message:
            case Fetch(number, oldest):
                session.fetch = number
                self._policy.on_fetch_began(session.id, oldest)
            case Progress(version, checked, token):
                session.token = token
                self._policy.on_progress(session.id, version, checked, now)
            case Unreachable(assignment):
                self._policy.on_unreachable(session.id, assignment, now)
            case Altered(assignment):
                self._policy.on_altered(session.id, assignment)
            case FetchEnded():
                self._policy.on_fetch_ended(session.id)
            case Ping():
                session.is_owed_status = True
                session.has_news.set()
            case _:
                raise violation(message)

    async def _tell(self, connection: Connection, session: _Session) -> None:
        sent = None
        while True:
            session.has_news.clear()
            if session.is_owed_status:
                session.is_owed_status = False
                await connection.send(self._status())
            order = self._order_for(session)
            if order is not None and order != sent:
                if sent is None or sent.version != order.version:
                    await connection.send(self._find(order.version).manifest)
                await connection.send(order)
                sent = order
            await session.has_news.wait()

    def _status(self) -> Status:
        return Status(self._next_version, round(self._peer_timeout * 1000))

    def _order_for(self, session: _Session) -> Order | None:
        planned = self._policy.order_of(session.id)
        if planned is None:
            return None
        version, assignment, parent, limit = planned
        if parent == _SOURCE:
            address, token = "", self._find(version).token
        else:
            address, token = self._sessions[parent].address, self._sessions[parent].token
        return Order(session.fetch, version, assignment, address, token, limit)

    def _find(self, version: int) -> Published:
        return next(published for published in self._published.values() if published.version == version)
