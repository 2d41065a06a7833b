"""Reads a version's chunks from the parents that the publisher names, on the subscriber's loop thread."""
from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from ._engine import Channel, Engine, Error, Request, TransferError
from ._weights_destination import Destination
from ._weights_loop import first_of
from ._weights_protocol import Altered, Order, Progress, Unreachable
from ._weights_session import Session
from ._weights_tensors import Value

_READS_IN_FLIGHT = 8
# After the publisher has failed this many times to give one chunk, there is nobody left to ask.
_TRIES_AT_SOURCE = 3


class _AlteredChunk(Exception):
    pass


class Fetcher:
    """One fetch, in one session.

    `serve` is called before a version's first byte is written. It exposes the destination to the other
    subscribers, and gives the token.
    """

    def __init__(self, engine: Engine, publisher: str, session: Session, values: dict[str, Value],
                 serve: Callable[[Destination], str], peer_timeout: float) -> None:
        self._engine = engine
        self._publisher = publisher
        self._session = session
        self._values = values
        self._serve = serve
        self._peer_timeout = peer_timeout
        self._token = ""
        self._checked = 0
        self._failures_at_source = 0

    async def run(self, oldest: int) -> Destination:
        """When it ends, in any way, no read is left that could write to the values."""
        self._session.begin_fetch(oldest)
        try:
            order = await self._order_after(None)
            destination = self._start()
            while self._checked < destination.chunks:
                await first_of(self._follow(order, destination), self._until_replaced(order))
                if self._checked == destination.chunks:
                    break
                order = await self._order_after(order)
                if order.version != destination.version:
                    destination = self._start()
            return destination
        finally:
            self._session.end_fetch()

    def _start(self) -> Destination:
        assert self._session.manifest is not None
        destination = Destination(self._values, self._session.manifest)
        self._token = self._serve(destination)
        self._report(destination, 0)
        return destination

    def _report(self, destination: Destination, checked: int) -> None:
        self._checked = checked
        self._failures_at_source = 0
        self._session.post(Progress(destination.version, checked, self._token))

    async def _order_after(self, last: Order | None) -> Order:
        """Waits for an order of another assignment."""
        session = self._session
        await session.until(lambda: session.order is not None and not _continues(session.order, last))
        assert session.order is not None
        return session.order

    async def _until_replaced(self, order: Order) -> None:
        await self._order_after(order)

    async def _follow(self, order: Order, destination: Destination) -> None:
        """Ends with the last chunk, or with a report to the publisher of why it cannot go on."""
        try:
            channel = self._engine.connect(order.address or self._publisher)
            try:
                await _within(self._connect_timeout(order), channel.ready(), "connect")
                await self._read(channel, order, destination)
            finally:
                channel.close()
        except _AlteredChunk:
            self._note_failure(order, "a chunk does not match its digest")
            self._session.post(Altered(order.assignment))
        except (Error, ValueError) as error:
            self._note_failure(order, str(error))
            self._session.post(Unreachable(order.assignment))

    def _connect_timeout(self, order: Order) -> float:
        assert self._session.status is not None
        return self._session.status.peer_timeout_ms / 1000 if order.address else self._peer_timeout

    def _note_failure(self, order: Order, cause: str) -> None:
        if order.address:
            return
        self._failures_at_source += 1
        if self._failures_at_source == _TRIES_AT_SOURCE:
            raise TransferError(f"version {order.version} cannot be read from the publisher at "
                                f"{self._publisher}: {cause}", "unreadable")

    async def _read(self, channel: Channel, order: Order, destination: Destination) -> None:
        session = self._session
        reads: deque[Request] = deque()

        def post() -> None:
            latest = session.order
            if latest is None or not _continues(latest, order):
                return
            end = min(latest.limit, destination.chunks, self._checked + _READS_IN_FLIGHT)
            for chunk in range(self._checked + len(reads), end):
                reads.append(channel.read(bytes.fromhex(latest.token), destination.pieces(chunk),
                                          chunk * destination.chunk_bytes))

        async def post_as_allowed() -> None:
            while True:
                post()
                await session.next_message()

        async def check_in_order() -> None:
            while self._checked < destination.chunks:
                post()
                if reads:
                    await self._check_first(reads, destination)
                else:
                    await session.next_message()

        try:
            await first_of(check_in_order(), post_as_allowed())
        finally:
            for read in reversed(reads):
                read.cancel()

    async def _check_first(self, reads: deque[Request], destination: Destination) -> None:
        if not reads[0].done():
            await _within(self._peer_timeout, reads[0], "read a chunk")
        reads[0].wait()
        if not destination.matches_digest(self._checked):
            raise _AlteredChunk
        reads.popleft()
        self._report(destination, self._checked + 1)
        # Reads may end as fast as they are checked, and the reports must still go out.
        await asyncio.sleep(0)


def _continues(order: Order | None, earlier: Order | None) -> bool:
    return order is not None and earlier is not None and order.assignment == earlier.assignment


async def _within(seconds: float, request: Request, action: str) -> None:
    async def end() -> None:
        await request

    async def time_out() -> None:
        await asyncio.sleep(seconds)
        raise TransferError(f"it took over {seconds:g} s to {action}", "timed_out")

    await first_of(end(), time_out())
