"""A worker's side of an iterable dataset."""
from __future__ import annotations

import collections
from typing import Any

from . import _codec, _protocol, _seeding
from ._protocol import Checkpoint, StreamReport, StreamRequest
from ._recipe import Recipe, shuffle_pipe
from ._source import Snapshot, Source

# A trainer's witness is never further behind than its prefetch.
_DIGESTS_KEPT = 8192


class StreamReader:
    """Reads one place's stream. Asked for any batch but its next, it restores or replays the stream to there.

    It is made just after the worker's set-up, whose generators the first epoch starts from.
    """

    def __init__(self, recipe: Recipe, where: str) -> None:
        self._recipe = recipe
        self._where = where
        self._first_random = _seeding.capture()
        self._source = Source(())
        #: This is the age of the seeds of the epoch that it is in.
        self._age: int | None = None
        #: It has called iter() on the dataset this often.
        self._passes = 0
        self._position = 0
        #: This is the dataset's state before it was first read. It rewinds one that holds its own position.
        self._unread_state: Snapshot | None = None
        #: This is for the start of its epoch, if it read the epoch from there and the dataset has a state.
        self._start: Checkpoint | None = None
        self._digests: collections.OrderedDict[int, int] = collections.OrderedDict()

    def read(self, request: StreamRequest) -> tuple[int, Any, tuple[Any, ...]]:
        self._seek(request)
        if request.closes:
            return _protocol.END, _seeding.capture(), tuple(StreamReport(0, self._start, True, False))
        kind, value, digest = self._advance()
        checkpoint = self._checkpoint() if self._position % request.snapshot_every == 0 else None
        diverged = not self._agrees_with(request.witness)
        return kind, value, tuple(StreamReport(digest, checkpoint, self._source.drained, diverged))

    def _checkpoint(self) -> Checkpoint | None:
        snapshot = self._source.snapshot()
        return (self._position, {"source": snapshot, "random": _seeding.capture()}) if snapshot else None

    def _seek(self, request: StreamRequest) -> None:
        earliest = request.checkpoint[0] if request.checkpoint else 0
        if request.seeds[1] != self._age or not earliest <= self._position <= request.position:
            self._restore(request)
        self._replay(request.position)

    def _restore(self, request: StreamRequest) -> None:
        """A state may leave something out, as Hugging Face's does its shuffle buffer. Only a replay of the
        whole epoch brings that back, and only for a stream that gives the same batches each time.
        """
        has_alternative = request.checkpoint and (not request.base or request.base[0] < request.checkpoint[0])
        if self._age is None and self._unread_state is None:
            self._unread_state = Source(self._recipe.dataset).snapshot()
        goes_back = self._age == request.seeds[1]
        self._go_to(request, request.checkpoint, self._unread_state if goes_back else None)
        if not has_alternative or self._remakes(request.witness):
            return
        self._go_to(request, request.base, self._unread_state)
        if not self._remakes(request.first_witness):
            self._go_to(request, request.checkpoint)

    def _remakes(self, witness: tuple[int, int] | None) -> bool:
        if witness is not None:
            self._replay(witness[0] + 1)
        return self._agrees_with(witness)

    def _agrees_with(self, witness: tuple[int, int] | None) -> bool:
        return witness is None or self._digests.get(witness[0], witness[1]) == witness[1]

    def _go_to(self, request: StreamRequest, checkpoint: Checkpoint | None,
               unread_state: Snapshot | None = None) -> None:
        if checkpoint is None:
            random_state = self._go_to_origin(request)
            replayed = request.origin and request.origin["checkpoint"]
            checkpoint = (0, {"source": None if replayed else unread_state, "random": random_state})
        self._open(request, checkpoint)
        self._age = request.seeds[1]

    def _go_to_origin(self, request: StreamRequest) -> _seeding.RandomState:
        """Leaves the dataset as the last epoch did, and gives the generators' states of that time."""
        origin = request.origin
        saw_last_epoch = self._age == request.seeds[1] - 1
        if origin and origin["checkpoint"] and not saw_last_epoch:
            self._open(request, origin["checkpoint"])
            self._replay(origin["position"])
        elif not saw_last_epoch:
            # A stream with no state may count its passes, to shuffle each differently, as webdataset's does.
            for _ in range(self._passes, request.seeds[1]):
                self._open(request, (0, {"source": None, "random": self._first_random}))
                self._advance()
        return dict(origin["random"]) if origin else self._first_random

    def _open(self, request: StreamRequest, checkpoint: Checkpoint) -> None:
        self._age = None
        self._passes += 1
        self._digests.clear()
        self._position, state = checkpoint
        shuffle_pipe(self._recipe.dataset, request.seeds[2])
        self._source = Source(self._recipe.dataset, request.batch_size, request.drop_last)
        # What iter() draws comes after the start of an epoch, and before any later checkpoint.
        _seeding.restore(state["random"])
        at_start = self._position == 0 and (state["source"] or self._source.snapshot())
        self._start = (0, {**state, "source": at_start}) if at_start else None
        self._source.open(state["source"])
        if self._position != 0:
            _seeding.restore(state["random"])

    def _replay(self, position: int) -> None:
        """The collation runs too, since it may draw random numbers."""
        while self._position < position:
            self._advance()

    def _advance(self) -> tuple[int, Any, int]:
        try:
            kind, value = _protocol.BATCH, self._recipe.collate_fn(self._source.draw())
        except StopIteration:
            self._source.drained = True
            kind, value = _protocol.END, None
        except Exception as error:
            kind, value = _protocol.ERROR, _protocol.describe_error(error, self._where)
        digest = _codec.digest(value) if kind == _protocol.BATCH else kind
        self._digests[self._position] = digest
        if len(self._digests) > _DIGESTS_KEPT:
            self._digests.popitem(last=False)
        self._position += 1
        return kind, value, digest
