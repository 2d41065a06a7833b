"""What a publisher of weights and its subscribers say to each other. docs/wire-format.md describes it."""
from __future__ import annotations

import json
import reprlib
from collections import deque
from typing import Any, NamedTuple, get_args, get_type_hints

from ._engine import Channel, Request, TransferError

PROTOCOL = 1
# Each message's tag has this in its upper half, and the protocol's version in the lower.
_MAGIC = int.from_bytes(b"HRWT", "big")

MIN_CHUNK_BYTES = 1 << 20
MAX_CHUNK_BYTES = 8 << 20
DIGEST_BYTES = 16

# While other threads want the GIL, each wait for it takes milliseconds, so one turn must take many messages.
_RECEIVES_POSTED = 16


class Hello(NamedTuple):
    """Opens a subscriber's session. `address` is where it serves the others, or empty."""

    address: str


class Fetch(NamedTuple):
    """Asks for the newest version, once that is at least `oldest`. `number` counts the session's fetches."""

    number: int
    oldest: int


class Progress(NamedTuple):
    """Says that the first `checked` chunks may be read from the window with this token."""

    version: int
    checked: int
    token: str


class Unreachable(NamedTuple):
    assignment: int


class Altered(NamedTuple):
    assignment: int


class FetchEnded(NamedTuple):
    pass


class Ping(NamedTuple):
    pass


class Status(NamedTuple):
    """Answers Hello and Ping, and tells of each new version. The versions below `next_version` are past."""

    next_version: int
    peer_timeout_ms: int


class Manifest(NamedTuple):
    """Describes a version, before the first Order for it. Each of `tensors` is the fields of an Entry."""

    version: int
    tensors: list  # type: ignore[type-arg]
    chunk_bytes: int
    digests: str


class Order(NamedTuple):
    """Lets a fetch read the first `limit` chunks from `address`, or from the publisher if that is empty."""

    fetch: int
    version: int
    assignment: int
    address: str
    token: str
    limit: int


class Entry(NamedTuple):
    """One tensor of a version. If it is tied to an earlier one, whose name is `tied_to`, it has no bytes."""

    name: str
    dtype: str
    shape: list  # type: ignore[type-arg]
    tied_to: str | None


Message = Hello | Fetch | Progress | Unreachable | Altered | FetchEnded | Ping | Status | Manifest | Order

_KINDS = {kind.__name__: kind for kind in get_args(Message)}
_FIELD_TYPES = {kind: list(get_type_hints(kind).values()) for kind in (*_KINDS.values(), Entry)}


def chunk_bytes_for(size: int) -> int:
    """Each subscriber in a chain trails the one before by a few chunks, and each chunk costs messages."""
    return min(max(size // 256, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)


def violation(what: object) -> TransferError:
    return TransferError(f"the peer broke the weights protocol: {reprlib.repr(what)}", "protocol_violation")


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, *message], separators=(",", ":")).encode()


def decode(data: bytes) -> Message:
    try:
        name, *fields = json.loads(data)
        kind = _KINDS[name]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise violation(data) from None
    message: Message = from_fields(kind, fields)
    return message


def from_fields(kind: Any, fields: object) -> Any:
    """Makes a message or an Entry of what a peer sent."""
    types = _FIELD_TYPES[kind]
    if not isinstance(fields, list) or len(fields) != len(types):
        raise violation(fields)
    for value, wanted in zip(fields, types):
        if not isinstance(value, wanted) or (wanted is int and not 0 <= value < 1 << 64):
            raise violation(fields)
    return kind(*fields)


class Connection:
    """Carries messages over a channel, which it owns. One task may receive while another sends."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._receives: deque[Request] = deque([channel.recv()])

    async def send(self, message: Message | bytes) -> None:
        data = message if isinstance(message, bytes) else encode(message)
        await self._channel.send(_MAGIC << 32 | PROTOCOL, data)

    async def receive(self) -> Message:
        result = await self._receives[0]
        self._receives.popleft()
        magic, protocol = divmod(result.tag, 1 << 32)
        if magic != _MAGIC:
            raise TransferError("the peer does not publish or fetch weights", "version_mismatch")
        if protocol != PROTOCOL:
            raise TransferError(f"the peer speaks version {protocol} of the weights protocol, and this end "
                                f"version {PROTOCOL}; install one release of headrace on both",
                                "version_mismatch")
        while len(self._receives) < _RECEIVES_POSTED:
            self._receives.append(self._channel.recv())
        return decode(result.data or b"")

    def close(self) -> None:
        while self._receives:
            self._receives.pop().cancel()
        self._channel.close()
