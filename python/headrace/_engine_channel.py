"""Channels and windows."""
from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._arguments import as_choice, as_count, as_flag, wrong_type
from ._engine_lists import PieceList
from ._engine_memory import as_memory, follow_streams, wait_for_streams
from ._engine_receive import Posted, Receive, Unclaimed
from ._engine_request import Request, WindowAccess
from ._engine_stats import ChannelStats, channel_stats
from ._engine_storage import ResizeGuard

if TYPE_CHECKING:
    from ._engine import Engine

Access = Literal["read", "write", "read_write"]

_CALL_WRITES = "this call writes to it"
_PEERS_WRITE = 'peers could write to it; expose it with access="read"'


class Window:
    """Memory that peers may read or write, from `expose`. Keep it: dropping it revokes it."""

    def __init__(self, owner: Engine | Channel, engine: Engine, memory: Any, access: Access,
                 direct: bool) -> None:
        as_choice("access", access, "read", "write", "read_write")
        exposed = as_memory("memory", memory, if_read_only=None if access == "read" else _PEERS_WRITE)
        wait_for_streams(exposed)
        self._owner = owner
        self._engine = engine
        self._nbytes = exposed.size()
        self._native = owner._native.expose(exposed, access, as_flag("direct", direct))
        self._token = self._native.token()
        self._resize_guard = ResizeGuard(memory)

    @property
    def token(self) -> bytes:
        """What a peer passes to `read` and `write`. It holds no address."""
        return self._token

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def revoke(self) -> None:
        """Ends access, and lets go of the memory. After this nothing touches it.

        A transfer in progress gets the engine's `cancel_grace` to finish, and then its channel aborts.
        """
        if not self._engine._forked:
            self._native.revoke()
        self._resize_guard.release()

    def __enter__(self) -> Window:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


class Channel:
    """A reliable connection to one peer, from `Engine.connect` or `Listener.accept`. Any thread may use it.

    Memory is one object with a buffer or `__dlpack__`, or a list of them, which counts as their bytes end to
    end. It must be contiguous, and must be left alone until the request ends. A channel that is dropped
    closes once its requests have ended and its windows are gone.
    """

    def __init__(self, engine: Engine, native: _native.EngineChannel) -> None:
        self._engine = engine
        self._unclaimed = Unclaimed()
        self._native = native
        engine._channels.add(native)

    def ready(self) -> Request:
        """Ends when the handshake does. The other calls need not wait for it."""
        self._engine._require_open()
        return Request(self, "ready", self._native.ready())

    def send(self, tag: int, data: Any) -> Request:
        """Ends when `data` may be changed again. It may wait for the peer's `recv`."""
        self._engine._require_open()
        tag = as_count("tag", tag)
        source = as_memory("data", data)
        follow_streams(self._native, source)
        return Request(self, "send", self._native.send(tag, source))

    def recv(self, tag: int | None = None, into: Any = None) -> Request:
        """Takes the earliest message with this tag, or with any if it is None.

        With no `into`, the result's `data` is a copy of the message, as bytes.
        """
        self._engine._require_open()
        if tag is not None:
            tag = as_count("tag", tag)
        destination = None
        if into is not None:
            destination = as_memory("into", into, if_read_only=_CALL_WRITES)
            wait_for_streams(destination)
        earlier = self._unclaimed.claim(tag, destination)
        return Receive(self, earlier or Posted(tag, destination, self._native.recv(tag, destination)))

    def expose(self, memory: Any, access: Access = "read_write", *, direct: bool = False) -> Window:
        """Opens memory to this channel's peer alone. `direct` is as for `Engine.expose`."""
        self._engine._require_open()
        return Window(self, self._engine, memory, access, direct)

    def write(self, token: bytes, data: Any, offset: int = 0,
              notice: tuple[int, Any] | None = None) -> Request:
        """Ends when `data`, which is memory or a PieceList, is in the peer's window.

        `notice` is a tag and some bytes, which are copied now. The peer receives them as an ordinary message,
        once every byte of the write is visible to it, and never if the write fails.
        """
        self._engine._require_open()
        token, offset = _as_token(token), _as_offset(offset, data)
        message = None if notice is None else _as_notice(notice)
        if isinstance(data, PieceList):
            follow_streams(self._native, data._memory)
            posted = self._native.write_list(token, data._native, message)
            return WindowAccess(self, "write", posted, token, data)
        source = as_memory("data", data)
        follow_streams(self._native, source)
        return WindowAccess(self, "write", self._native.write(token, offset, source, message), token)

    def read(self, token: bytes, into: Any, offset: int = 0) -> Request:
        """Ends when `into`, which is memory or a PieceList, is filled from the peer's window."""
        self._engine._require_open()
        token, offset = _as_token(token), _as_offset(offset, into)
        if isinstance(into, PieceList):
            item = into._memory.first_read_only()
            if item is not None:
                raise ValueError(f"item {item} of the PieceList's memory is read-only, and read writes to it")
            follow_streams(self._native, into._memory)
            posted = self._native.read_list(token, into._native)
            return WindowAccess(self, "read", posted, token, into)
        destination = as_memory("into", into, if_read_only=_CALL_WRITES)
        follow_streams(self._native, destination)
        return WindowAccess(self, "read", self._native.read(token, offset, destination), token)

    def flush(self) -> Request:
        """Ends when all earlier sends and writes are at the peer."""
        self._engine._require_open()
        return Request(self, "flush", self._native.flush())

    def close(self) -> Request:
        """Cancels the receives that have no message yet. Ends when all that was sent has arrived."""
        self._engine._require_own_process()
        return Close(self, "close", self._native.close())

    def stats(self) -> ChannelStats:
        self._engine._require_open()
        return channel_stats(self._native.stats())

    def __del__(self) -> None:
        # Ctrl-C may have ended __init__ early.
        if hasattr(self, "_native"):
            self._engine._retire(self._native)

    def _reason(self) -> str:
        """Says why the channel has ended, if it has."""
        return "the engine was closed" if self._engine._closed else self._native.reason()


class Close(Request):
    """Programs close a channel that has failed and look no further, so this one never warns."""

    __slots__ = ()

    def _warn_of_failure(self) -> None:
        pass


def _as_bytes(name: str, value: Any) -> bytes:
    try:
        return value if isinstance(value, bytes) else memoryview(value).tobytes()
    except TypeError:
        raise wrong_type(name, "bytes", value) from None


def _as_token(value: Any) -> bytes:
    token = _as_bytes("token", value)
    if len(token) != _native.token_size:
        raise ValueError(f"token must be the {_native.token_size} bytes of Window.token, not {len(token)}")
    return token


def _as_offset(value: Any, data: object) -> int:
    offset = as_count("offset", value)
    if offset != 0 and isinstance(data, PieceList):
        raise ValueError("offset must be 0 with a PieceList, whose pieces have offsets of their own")
    return offset


def _as_notice(value: Any) -> tuple[int, bytes]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise wrong_type("notice", "a pair of a tag and bytes", value)
    return as_count("the notice's tag", value[0]), _as_bytes("the notice's message", value[1])
