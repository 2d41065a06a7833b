"""The Engine and its listeners. docs/python-engine.md is the manual."""
from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from . import _native
from ._arguments import (as_choice, as_count, as_flag, as_optional_path, as_seconds, as_text, as_texts,
                         wrong_type)
from ._engine_channel import Access, Channel, Window
from ._engine_completions import Completions
from ._engine_errors import Error, TransferError
from ._engine_lists import PieceList
from ._engine_request import POLL_S, Request, Result, wait_slices
from ._engine_stats import ListenerStats, TransportReport

__all__ = [
    "Channel", "Engine", "Error", "Listener", "PieceList", "Request", "Result", "TransferError", "Window",
]

# How long an engine waits for its channels to close: when asked to, and when it is dropped or Python exits.
_CLOSE_S = 5.0
_BRIEF_CLOSE_S = 1.0

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """Moves memory between processes, on threads of its own. Any thread may use it, and all that it makes.

    Args:
        threads: How many progress threads it has. A large transfer spreads over them.
        transports: Some of "shm", "tcp", "rdma" and "fabric". None is all that the host has but "fabric".
        cpus: The CPUs on which the progress threads run.
        near: The name of a NIC, on whose CPUs the progress threads run.
        connections: TCP connections to each address of a peer. None adds them while they add speed.
        key_file: Admits only peers that have the same key.
        trust_network: Allows listening beyond loopback with no key.
        handshake_timeout: Seconds in which a channel must be set up.
        host_timeout: A channel fails once its peer's host has been silent for this many seconds.
        cancel_grace: Seconds that `cancel` and `revoke` let a begun transfer run before its channel aborts.
        reconnect: Lets a channel with one connection replace it and go on.
        fabric_provider: The provider of libfabric's that "fabric" uses. None is EFA, or else "tcp".
    """

    def __init__(self, threads: int = 1, *, transports: Iterable[str] | None = None,
                 cpus: Iterable[int] | None = None, near: str | None = None, connections: int | None = None,
                 key_file: str | os.PathLike[str] | None = None, trust_network: bool = False,
                 handshake_timeout: float = 10, host_timeout: float = 10, cancel_grace: float = 0.2,
                 reconnect: bool = False, fabric_provider: str | None = None) -> None:
        if cpus is not None and not isinstance(cpus, Iterable):
            raise wrong_type("cpus", "a list of integers", cpus)
        self._forked = False
        self._closed = False
        # The first caller of `close` takes it, and never gives it back.
        self._right_to_close = threading.Lock()
        self._channels: set[_native.EngineChannel] = set()
        self._native = _native.Engine(
            _as_transports(transports), as_count("threads", threads, 31),
            [as_count("each of cpus", cpu, 31) for cpu in (() if cpus is None else cpus)],
            b"" if near is None else as_text("near", near),
            0 if connections is None else as_count("connections", connections, 32),
            as_optional_path("key_file", key_file), as_flag("trust_network", trust_network),
            as_seconds("handshake_timeout", handshake_timeout), as_seconds("host_timeout", host_timeout),
            as_seconds("cancel_grace", cancel_grace), as_flag("reconnect", reconnect),
            b"" if fabric_provider is None else as_text("fabric_provider", fabric_provider))
        self._completions = Completions()
        _engines.add(self)

    def listen(self, address: str = "127.0.0.1:0") -> Listener:
        """Listens on "host:port[,host:port]". Port 0 picks a port."""
        self._require_open()
        return Listener(self, self._native.listen(as_text("address", address)))

    def connect(self, address: str) -> Channel:
        """Returns at once, but for looking up a host's name. A failure to connect fails the requests."""
        self._require_open()
        return Channel(self, self._native.connect(as_text("address", address)))

    def allocate(self, nbytes: int) -> memoryview:
        """Gives zeroed memory that a peer on this host copies from once, where other memory takes two copies.

        Arrays and tensors that are made on it count as the same. It lives as long as any view of it.
        """
        self._require_open()
        return memoryview(self._native.allocate(as_count("nbytes", nbytes, 63)))

    def expose(self, memory: Any, access: Access = "read_write", *, direct: bool = False) -> Window:
        """Opens memory, or a list of it end to end, to the peers of all channels, present and future.

        With `direct`, an RDMA NIC carries out the peers' reads and writes, with no CPU at this end.
        """
        self._require_open()
        return Window(self, self, memory, access, direct)

    def report(self) -> list[TransportReport]:
        """Says for each transport how it runs here, or why it cannot."""
        self._require_open()
        return [TransportReport(*fields) for fields in self._native.report()]

    def close(self, timeout: float | None = _CLOSE_S) -> None:
        """Closes the channels, and waits up to `timeout` for what they sent to arrive.

        It then aborts what is left, ends access to all windows, and stops the threads.
        """
        if timeout is not None:
            as_seconds("timeout", timeout)
        if self._take_right_to_close():
            self._shut_down(timeout)
            self._completions.join()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self.close(_CLOSE_S if kind is None else 0)

    def __del__(self) -> None:
        # It joins no Python thread. The collector may run it under a lock that a thread needs to end.
        if hasattr(self, "_completions") and self._take_right_to_close():
            self._shut_down(_BRIEF_CLOSE_S)

    def _take_right_to_close(self) -> bool:
        return not self._forked and self._right_to_close.acquire(blocking=False)

    def _shut_down(self, timeout: float | None) -> None:
        try:
            # These outlive the engine, since dropping one that is running would wait for `cancel_grace`.
            closing = [channel.close() for channel in self._channels.copy()]
            _wait_for_all(closing, timeout)
        finally:
            self._closed = True
            self._native.close()
            self._completions.stop()
            self._channels.clear()

    def _retire(self, channel: _native.EngineChannel) -> None:
        """Closes a channel that the program has dropped, so that what it sent still arrives."""
        if self._forked or self._closed:
            return
        self._completions.watch(channel.close(), lambda: self._channels.discard(channel))

    def _require_own_process(self) -> None:
        if self._forked:
            raise TransferError("this engine was inherited through fork, and works only in the process that "
                                "made it; make another Engine here", "forked")

    def _require_open(self) -> None:
        self._require_own_process()
        if self._closed:
            raise TransferError("the engine is closed", "closed")


class Listener:
    """Accepts peers, from `Engine.listen`. Closing or dropping it frees the port."""

    def __init__(self, engine: Engine, native: _native.EngineListener) -> None:
        self._engine = engine
        self._native = native
        self._address = native.address()

    @property
    def address(self) -> str:
        """The bound addresses with their real ports, as `Engine.connect` takes them."""
        return self._address

    def accept(self, timeout: float | None = None) -> Channel:
        """Waits for a peer that has finished the handshake. Raises TimeoutError if none comes in time."""
        for seconds in wait_slices(timeout):
            if (channel := self._try_accept(seconds)) is not None:
                return channel
        raise TimeoutError(f"no peer has connected to {self._address} after {timeout} s")

    async def accept_async(self) -> Channel:
        """Does the same in asyncio. Cancelling it loses no peer."""
        import asyncio

        loop = asyncio.get_running_loop()
        while (channel := self._try_accept(0)) is None:
            try:
                # A loop takes one reader for each descriptor, and several tasks may accept.
                fd = self._native.duplicate_fd()
            except Error:
                # The process has no descriptor to spare, or the next try says that the listener is closed.
                await asyncio.sleep(POLL_S)
                continue
            readable = asyncio.Event()
            # Closing the listener does not make the descriptor readable.
            timer = loop.call_later(4 * POLL_S, readable.set)
            try:
                loop.add_reader(fd, readable.set)
                await readable.wait()
            finally:
                timer.cancel()
                loop.remove_reader(fd)
                os.close(fd)
        return channel

    def stats(self) -> ListenerStats:
        """Counts the peers that were accepted and refused, and says why the last was refused."""
        self._engine._require_open()
        return ListenerStats(*self._native.stats())

    def close(self) -> None:
        """Frees the port, and drops the peers that were not yet accepted."""
        if not self._engine._forked:
            self._native.close()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _try_accept(self, seconds: float) -> Channel | None:
        self._engine._require_open()
        try:
            # Ctrl-C is raised as this returns, while the listener still has the peer.
            self._native.wait(seconds)
        except Error:
            self._engine._require_open()
            raise
        native = self._native.take()
        return None if native is None else Channel(self._engine, native)


def _wait_for_all(requests: list[_native.EngineRequest], timeout: float | None) -> None:
    """Removes those that have ended."""
    for seconds in wait_slices(timeout):
        deadline = time.monotonic() + seconds
        while requests and requests[-1].wait(deadline - time.monotonic()):
            requests.pop()
        if not requests:
            return


def _as_transports(names: Iterable[str] | None) -> list[str]:
    if names is None:
        return ["shm", "tcp", "rdma"] if _native.has_rdma else ["shm", "tcp"]
    chosen = [as_choice("each of transports", name.decode(errors="replace"), "shm", "tcp", "rdma", "fabric")
              for name in as_texts("transports", names)]
    if not chosen:
        raise ValueError("transports must name at least one, or be None")
    return chosen


@atexit.register
def _close_engines() -> None:
    """The threads must stop before Python frees the memory that they use."""
    for engine in list(_engines):
        engine.close(_BRIEF_CLOSE_S)


def _mark_engines_forked() -> None:
    for engine in _engines:
        engine._forked = True


os.register_at_fork(after_in_child=_mark_engines_forked)
