"""Receives. One that the program gives up must not swallow the message that its next one is for."""
from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._engine_errors import TransferError
from ._engine_request import Interest, Request

if TYPE_CHECKING:
    from ._engine_channel import Channel


@dataclass(eq=False)
class Posted:
    """A receive with its arguments."""

    tag: int | None
    destination: _native.Memory | None
    native: _native.EngineRequest

    def has_arguments(self, tag: int | None, destination: _native.Memory | None) -> bool:
        if self.destination is None or destination is None:
            return tag == self.tag and destination is self.destination
        return tag == self.tag and destination.is_same(self.destination)


class Unclaimed:
    """The receives of one channel that had a message when they were given up.

    It takes no lock, since finalisers use it.
    """

    def __init__(self) -> None:
        self._receives: list[Posted] = []

    def add(self, posted: Posted) -> None:
        if posted not in self._receives:
            self._receives.append(posted)

    def remove(self, posted: Posted) -> bool:
        """Tells whether it was there."""
        with contextlib.suppress(ValueError):
            self._receives.remove(posted)
            return True
        return False

    def claim(self, tag: int | None, destination: _native.Memory | None) -> Posted | None:
        """Takes the earliest that has these arguments."""
        for posted in self._receives[:]:
            if posted.has_arguments(tag, destination) and self.remove(posted):
                return posted
        return None


class Receive(Request):
    """The program gives it up by cancelling its task, or by dropping it after a wait that ended early."""

    __slots__ = ("_posted",)

    def __init__(self, channel: Channel, posted: Posted) -> None:
        # It is None once the program has been told, so that the destination is let go.
        self._posted: Posted | None = posted
        super().__init__(channel, "recv", posted.native)

    def _explain(self, code: str) -> TransferError:
        if code not in ("short_buffer", "pool_exhausted"):
            return super()._explain(code)
        size = self._native.size()
        text = f"recv has no room for a message of {size} bytes, which stays queued for the next recv"
        return TransferError(text, code, size=size)

    def _warn_of_failure(self) -> None:
        # A peer may close without sending all that this end was ready for.
        if self._native.error() != "closed":
            super()._warn_of_failure()

    def _drop(self) -> None:
        # With no destination, going on would only lose a message. A task that is cancelled before it starts
        # drops its receive in this way.
        has_destination = self._posted is not None and self._posted.destination is not None
        if self._interest is Interest.NEVER_ASKED and has_destination:
            super()._drop()
        elif self._native.is_moving():
            # Cancelling it could abort the channel.
            self._leave_unclaimed()
            super()._drop()
        else:
            self._give_up()

    def _cancel_with_task(self) -> None:
        self._give_up()

    def _give_up(self) -> None:
        self._native.cancel()
        if self._native.error() is None:
            self._leave_unclaimed()
        else:
            self._posted = None
        self._interest = Interest.TOLD

    def _leave_unclaimed(self) -> None:
        if (posted := self._posted) is not None:
            self._channel._unclaimed.add(posted)

    def _tell(self) -> None:
        posted, self._posted = self._posted, None
        # A program may still ask for the result of a request whose task it cancelled.
        if posted is not None and self._interest is Interest.TOLD:
            self._channel._unclaimed.remove(posted)
        super()._tell()
