"""An epoch's draws in the trainer, from a sampler or a stream, and how to come back to them."""
from __future__ import annotations

import collections
import contextlib
import warnings
from typing import Any

import torch

from . import _codec, _seeding
from ._source import Snapshot, Source

# This stands for the digest of the first batch of an epoch that has none.
_EMPTY = -1


def has_snapshot(saved: dict[str, Any]) -> bool:
    """Says whether what `Draws.state` gave holds a state of the source's own."""
    _, snapshot = saved["checkpoint"]
    return bool(snapshot)


class Draws:
    """Numbers a source's batches, and records which of them the trainer has consumed.

    To resume, it restores the source's latest snapshot, if it has one, and draws again from there. The
    generators are then as they were when the epoch began, so that a shuffle comes out the same. A source that
    is read from its start is read as far as it had been, since the prefetch has used up those random numbers.
    """

    def __init__(self, source: Source, generators: list[torch.Generator], snapshot_every: int, rank: int,
                 saved: dict[str, Any] | None = None) -> None:
        self._source = source
        self._generators = generators
        self._snapshot_every = snapshot_every
        #: The batches before `next` are consumed, and so are those in `ahead`.
        self._next: int = saved["next"] if saved else 0
        self._ahead: set[int] = set(saved["ahead"]) if saved else set()
        #: This is the number of a consumed batch or of the next one, and the source's snapshot before it.
        self._checkpoint: tuple[int, Snapshot | None] = saved["checkpoint"] if saved else (0, None)
        #: These are the generators' states when the source was opened, and at its first draw.
        self._at_open: dict[str, Any] | None = saved["at_open"] if saved else None
        self._at_first_draw: dict[str, Any] | None = saved["at_first_draw"] if saved else None
        self._rank = rank
        # Lightning and Accelerate give one rank's state to all the others, whose batches differ.
        own = saved if saved and saved["rank"] == rank else {}
        self._first_digest: int | None = own.get("first_digest")
        #: This is a digest of all the batches drawn. It is of use only until a snapshot replaces the replay.
        self._digest = 0
        #: A replay from the start makes this many draws, and must come to this digest.
        self._saved_draws: tuple[int, int | None] = (saved["drawn"] if saved else 0, own.get("digest"))
        self._redrawn: collections.deque[tuple[int, Any]] = collections.deque()
        self._snapshots: dict[int, Snapshot] = {}
        self._replay_due = bool(saved)
        #: This many have been drawn.
        self.position = 0

    def open(self) -> None:
        """Calls iter() on the source now, and not at the first draw. A resumed source waits regardless."""
        if self._replay_due:
            return
        self._at_open = self._capture()
        self._checkpoint = (0, self._source.snapshot())
        self._source.open()

    def draw(self) -> tuple[int, Any]:
        """Gives the next batch that is not consumed, with its number. Raises StopIteration at the end."""
        if self._replay_due:
            # The first draw may shuffle. It takes the trainer's random numbers only if it was about to.
            draws_again = self._next == 0 and _seeding.capture() != self._first_draw()["global"]
            with _seeding.preserved():
                self._replay()
                if self._checkpoint[0] == 0:
                    self._redraw_prefetched()
                if draws_again and not self._redrawn:
                    return self._draw_unconsumed()
        if self._redrawn:
            return self._redrawn.popleft()
        if self._at_first_draw is None:
            self._checkpoint = self._latest_checkpoint()
            self._at_first_draw = self._capture()
        return self._draw_unconsumed()

    def consume(self, number: int) -> None:
        self._ahead.add(number)
        while self._next in self._ahead:
            # In this order, a signal handler that takes the state never finds the batch unconsumed.
            self._next += 1
            self._ahead.remove(self._next - 1)
            if self._next in self._snapshots:
                self._checkpoint = (self._next, self._snapshots.pop(self._next))

    def run_out(self) -> None:
        """Leaves a source that has state as the end of the saved epoch left it, ready for the next."""
        if self._checkpoint[1] is not None:
            with _seeding.preserved(), contextlib.suppress(StopIteration):
                self.draw()

    def state(self) -> dict[str, Any]:
        # The draw that finds the end counts, since a sampler may shuffle for its next epoch there.
        drawn, digest = (self._saved_draws if self._replay_due
                         else (self.position + self._source.drained, self._digest))
        return {"next": self._next, "ahead": sorted(self._ahead), "checkpoint": self._latest_checkpoint(),
                "at_open": self._at_open, "at_first_draw": self._first_draw(),
                "first_digest": self._first_digest, "drawn": drawn, "digest": digest, "rank": self._rank}

    def _first_draw(self) -> dict[str, Any]:
        return self._at_first_draw or self._capture()

    def _latest_checkpoint(self) -> tuple[int, Snapshot | None]:
        untouched = self._at_open is None and self._at_first_draw is None
        return (0, self._source.snapshot()) if untouched else self._checkpoint

    def _draw_unconsumed(self) -> tuple[int, Any]:
        while True:
            if drawn := self._draw_unless_consumed():
                return drawn

    def _draw_unless_consumed(self) -> tuple[int, Any] | None:
        number = self.position
        batch = self._draw_next()
        if self.position % self._snapshot_every == 0 and (snapshot := self._source.snapshot()):
            self._snapshots[self.position] = snapshot
        return (number, batch) if number >= self._next and number not in self._ahead else None

    def _replay(self) -> None:
        self._replay_due = False
        self.position, snapshot = self._checkpoint
        if self.position == 0 and snapshot is not None and self._is_from_last_epoch(snapshot):
            snapshot = None
        self._reopen(snapshot)
        while self.position < self._next:
            try:
                self._draw_next()
            except StopIteration:
                raise ValueError(f"the state was saved after {self._next} batches of its epoch, and this "
                                 f"epoch has only {self.position}") from None

    def _redraw_prefetched(self) -> None:
        drawn, digest = self._saved_draws
        with contextlib.suppress(StopIteration):
            while self.position < drawn:
                if batch := self._draw_unless_consumed():
                    self._redrawn.append(batch)
        if digest not in (None, self._digest) and (self._next or self._ahead):
            warnings.warn("The DataLoader's sampler or stream was read again to resume, and differs from "
                          "what it gave before, so samples may be repeated or missed. Call set_epoch as "
                          "before and seed it from that alone, or give it state_dict and load_state_dict.",
                          RuntimeWarning, stacklevel=2)

    def _reopen(self, snapshot: Snapshot | None) -> None:
        self._restore(self._at_open or self._at_first_draw)
        self._source.open(snapshot)
        if self._at_open is not None:
            self._restore(self._at_first_draw)

    def _is_from_last_epoch(self, snapshot: Snapshot) -> bool:
        """Many sources, such as Hugging Face's streams, rewind only when they are next read. A snapshot from
        before an epoch's first draw then says where the last epoch ended, and must not be restored.
        """
        restored = self._first_digest_from(snapshot)
        if self._first_digest is None:
            return restored == _EMPTY
        return restored != self._first_digest and self._first_digest_from(None) == self._first_digest

    def _first_digest_from(self, snapshot: Snapshot | None) -> int:
        self._reopen(snapshot)
        try:
            return _codec.digest(self._source.draw())
        except StopIteration:
            return _EMPTY

    def _draw_next(self) -> Any:
        try:
            batch = self._source.draw()
        except StopIteration:
            if self.position == 0:
                self._first_digest = _EMPTY
            raise
        self.position += 1
        if self._checkpoint[0] == 0:
            self._digest = (31 * self._digest + _codec.digest(batch)) % 2**64
        if self.position == 1:
            self._first_digest = self._digest
        return batch

    def _capture(self) -> dict[str, Any]:
        return {"global": _seeding.capture(), "own": list(map(_seeding.generator_state, self._generators))}

    def _restore(self, captured: dict[str, Any] | None) -> None:
        if captured is None:
            return
        _seeding.restore(captured["global"])
        for generator, state in zip(self._generators, captured["own"]):
            _seeding.restore_generator(generator, state)
