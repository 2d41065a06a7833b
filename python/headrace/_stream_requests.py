"""Asks workers for the batches of an iterable dataset."""
from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from . import _codec, _native, _protocol
from ._protocol import Checkpoint, StreamReport, StreamRequest


@dataclasses.dataclass
class _Place:
    """Records what the trainer has had from one place. The checkpoint is its latest."""

    consumed: int = 0
    drained: bool = False
    checkpoint: Checkpoint | None = None
    origin: dict[str, Any] | None = None
    witness: tuple[int, int] | None = None


class StreamRequests:
    """Takes batches from the places in turn, as torch does. Each request carries its place's latest state."""

    def __init__(self, template: StreamRequest, depth: int, saved: dict[str, Any] | None) -> None:
        """Each place is asked for `depth` batches ahead."""
        self._template = template
        self._depth = depth
        self._places = ([_Place(**place) for place in saved["places"]] if saved
                        else [_Place() for _ in range(template.places)])
        #: The next batch comes from this place.
        self._turn: int = saved["turn"] if saved else 0
        self._requested = [place.consumed for place in self._places]
        #: These have the fields of each place's next request that say how to find its position.
        self._hints: list[dict[str, Any]] = [
            {"checkpoint": place.checkpoint, "base": place.checkpoint, "witness": place.witness,
             "origin": None if place.checkpoint else place.origin} for place in self._places]
        self._started = False
        self._diverged: set[int] = set()
        #: These could not be set up or restored. That ends them in this epoch, but is not part of the state.
        self._failed: set[int] = set()
        #: This maps the feed's index of each request that has no reply yet to its place.
        self.outstanding: dict[int, int] = {}

    def send(self, feed: _native.RequestLoader) -> None:
        """Sends the first requests. Each later one follows a reply."""
        if self._started:
            return
        self._started = True
        count = len(self._places)
        for turn in range(self._turn, self._turn + self._depth * count):
            self._ask(feed, turn % count)

    def accept(self, feed: _native.RequestLoader, index: int, report: tuple[Any, ...]) -> None:
        """Counts a reply as consumed, and sends the request that takes its place."""
        number = self.outstanding.pop(index)
        if report == _protocol.NO_REPORT:
            self._failed.add(number)
            return
        place = self._places[number]
        digest, checkpoint, drained, diverged = StreamReport(*report)
        if self._is_open(number):
            if digest is not None:
                place.witness = (place.consumed, digest)
                self._hints[number].update(checkpoint=place.checkpoint, witness=place.witness)
                self._hints[number].setdefault("first_witness", place.witness)
            place.consumed += 1
            place.checkpoint = checkpoint or place.checkpoint
            place.drained = drained
        self._turn = (number + 1) % len(self._places)
        self._ask(feed, number)
        if diverged and number not in self._diverged:
            self._diverged.add(number)
            warnings.warn(f"The stream of DataLoader worker {number} was read again, and differs from what "
                          "it gave before, so samples may be repeated or missed. Seed its randomness from "
                          "torch, NumPy or random, or keep that in the dataset's state_dict.",
                          RuntimeWarning, stacklevel=2)

    def has_ended(self, index: int) -> bool:
        """Says whether a reply is from a place that had ended before."""
        return not self._is_open(self.outstanding[index])

    def send_closes(self, feed: _native.RequestLoader) -> dict[int, int]:
        """Asks how each place's epoch ends. Gives the place for each of these requests."""
        return {self._request(feed, number, closes=True): number for number in range(len(self._places))}

    def next_epoch(self, ends: dict[int, tuple[Any, StreamReport]]) -> dict[str, Any]:
        """Gives the state from which persistent workers go on, given the replies to `send_closes`."""
        places = [_Place() for _ in self._places]
        for number, (random_state, report) in ends.items():
            # It must be from before the close. Many streams apply a state only when they are next read, so
            # with no batch left to replay they would begin the next epoch where this one ended.
            checkpoint = self._places[number].checkpoint or report.checkpoint
            places[number].origin = {"random": random_state, "position": self._requested[number],
                                     "checkpoint": checkpoint}
        return {"places": list(map(vars, places)), "turn": 0}

    def state(self) -> dict[str, Any]:
        return {"places": [dict(vars(place)) for place in self._places], "turn": self._turn}

    def _is_open(self, number: int) -> bool:
        return not self._places[number].drained and number not in self._failed

    def _ask(self, feed: _native.RequestLoader, number: int) -> None:
        if self._is_open(number):
            self.outstanding[self._request(feed, number, closes=False)] = number
            self._requested[number] += 1

    def _request(self, feed: _native.RequestLoader, number: int, closes: bool) -> int:
        request = self._template._replace(place=number, position=self._requested[number], closes=closes,
                                          **self._hints[number])
        return feed.request(_codec.dumps((_protocol.STREAM, *request)), number)
