"""Asks workers for the batches of a map-style dataset."""
from __future__ import annotations

from typing import Any

from . import _codec, _native, _protocol, _seeding
from ._draws import Draws


class IndexRequests:
    """Draws each batch's indices when torch would, or sooner where that has no effect but on speed."""

    def __init__(self, draws: Draws, seeds: _seeding.EpochSeeds, rank: int, batched: bool, depth: int,
                 free_reads: float) -> None:
        """Torch keeps `depth` batches requested. The first `free_reads` may be drawn at any time."""
        self._draws = draws
        self._seeds = seeds
        self._rank = rank
        self._kind = _protocol.SAMPLES if batched else _protocol.SAMPLE
        self._depth = depth
        self._free_reads = free_reads
        self._drained = False
        #: This maps the feed's index of each request that has no reply yet to its batch's number.
        self.outstanding: dict[int, int] = {}

    def send(self, feed: _native.RequestLoader) -> None:
        if self._drained:
            return
        due = self._depth - len(self.outstanding)
        if self._draws.position < self._free_reads:
            due = max(due, int(min(feed.requests_wanted(), self._free_reads - self._draws.position)))
        for _ in range(due):
            try:
                number, index = self._draws.draw()
            except StopIteration:
                self._drained = True
                return
            seed = _seeding.batch_seed(self._seeds, self._rank, number)
            self.outstanding[feed.request(_codec.dumps((self._kind, seed, index)), None)] = number

    def accept(self, feed: _native.RequestLoader, index: int, report: tuple[Any, ...]) -> None:
        """Counts a reply as consumed, and sends the requests that take its place."""
        number = self.outstanding.pop(index)
        self.send(feed)
        self._draws.consume(number)

    def has_ended(self, index: int) -> bool:
        """Only a stream can end before its requests do."""
        return False

    def state(self) -> dict[str, Any]:
        return self._draws.state()
