"""Publishing and fetching of a state_dict. docs/weights.md is the manual."""
from __future__ import annotations

import contextlib
import socket
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ._arguments import as_count, as_seconds, as_text, wrong_type
from ._engine import Engine, Error, Listener
from ._weights_client import Client
from ._weights_coordinator import Coordinator, Published, PublisherStats
from ._weights_loop import LoopThread
from ._weights_snapshot import Layout, Snapshot
from ._weights_tensors import values_of

__all__ = ["WeightPublisher", "WeightSubscriber"]


class WeightPublisher:
    """Offers versions of a state_dict. Subscribers serve each other, so it sends about one copy of each.

    Args:
        engine: It moves the bytes, and its key admits the subscribers.
        address: Where to listen, as `Engine.listen` takes it.
        peer_timeout: Seconds after which the others go round a subscriber that has stopped.
    """

    def __init__(self, engine: Engine, address: str = "127.0.0.1:0", *, peer_timeout: float = 3) -> None:
        self._engine = _as_engine(engine)
        self._coordinator = Coordinator(_as_peer_timeout(peer_timeout))
        listener = engine.listen(address)
        self._address = listener.address
        self._publishing = threading.Lock()
        self._version: int | None = None
        self._snapshots: dict[int, Snapshot] = {}
        self._thread = LoopThread("WeightPublisher")
        weakref.finalize(self, self._thread.stop)
        self._thread.run(self._coordinator.start, listener)

    @property
    def address(self) -> str:
        """What subscribers connect to, with the real port."""
        return self._address

    def publish(self, state_dict: Mapping[str, Any], version: int | None = None) -> int:
        """Copies the values, and offers the copy. They may change again as soon as this returns.

        It waits for no subscriber. `version` must be above the last, and by default is the next, from 1.
        """
        self._engine._require_open()
        layout = Layout(values_of(state_dict, writable=False))
        with self._publishing:
            version = self._next_version(version)
            number = self._thread.run(self._coordinator.withdraw_snapshot)
            snapshot = self._snapshot(number, layout.nbytes)
            manifest, chunks = snapshot.fill(layout, version)
            published = Published(version, chunks, manifest, snapshot.token)
            self._version = version
            self._thread.run(self._coordinator.announce, number, published)
        return version

    def stats(self) -> PublisherStats:
        """Counts the subscribers, the bytes sent to them, and the times that one had to change its parent."""
        return self._thread.run(self._coordinator.stats)

    def close(self) -> None:
        """Frees the port and the copies, without waiting for fetches. The engine stays open."""
        self._thread.stop()
        # It takes no lock, which a signal handler or a forked child could find held by `publish`.
        snapshots, self._snapshots = self._snapshots.copy(), {}
        for snapshot in snapshots.values():
            snapshot.close()

    def __enter__(self) -> WeightPublisher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_version(self, asked: int | None) -> int:
        version = as_count("version", (self._version or 0) + 1 if asked is None else asked, 63)
        if self._version is not None and version <= self._version:
            raise ValueError(f"version must be above {self._version}, the last one, not {version}")
        return version

    def _snapshot(self, number: int, nbytes: int) -> Snapshot:
        # `close` may replace the dictionary meanwhile.
        snapshots = self._snapshots
        if number in snapshots and snapshots[number].nbytes != nbytes:
            snapshots.pop(number).close()
        if number not in snapshots:
            snapshots[number] = Snapshot(self._engine, nbytes)
        return snapshots[number]


class WeightSubscriber:
    """Fetches versions into a state_dict, and serves the last one to other subscribers until it is closed.

    Args:
        engine: It moves the bytes. Its key must be the publisher's.
        address: The publisher's. It need not be listening yet.
        listen: Where the other subscribers reach this one. None is any port of the address from which this
            host reaches the publisher.
        peer_timeout: Seconds for which the publisher may be silent before a call gives up on it.
    """

    def __init__(self, engine: Engine, address: str, *, listen: str | None = None,
                 peer_timeout: float = 30) -> None:
        _as_engine(engine)
        peer_timeout = _as_peer_timeout(peer_timeout)
        address = as_text("address", address).decode(errors="replace")
        own_host = _host_facing(address)
        listener = _try_to_listen(engine, own_host) if listen is None else engine.listen(listen)
        own_address = "" if listener is None else _without_wildcards(listener.address, own_host)
        self._client = Client(engine, address, own_address, peer_timeout)
        self._in_call = threading.Lock()
        self._thread = LoopThread("WeightSubscriber")
        weakref.finalize(self, self._thread.stop)
        self._thread.run(self._client.start, listener)

    @property
    def version(self) -> int | None:
        """The version that `fetch` last left whole. None before that, and once a later one writes."""
        return self._client.version

    def fetch(self, state_dict: Mapping[str, Any], newer_than: int | None = None,
              timeout: float | None = None) -> int:
        """Fills the values in place with the newest version, once there is one above `newer_than`.

        It gives the version, and every byte is then of that version. If it raises, as with TimeoutError,
        nothing writes the values any more, and `version` is None if they may be a mix.
        """
        values = values_of(state_dict, writable=True)
        oldest = _oldest(newer_than)
        with self._one_call():
            destination = self._thread.run(self._client.fetch, values, oldest, _as_timeout(timeout))
            destination.finish()
            self._client.version = destination.version
        return destination.version

    def wait(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Gives the newest version, once there is one above `newer_than`. It fetches nothing."""
        with self._one_call():
            return self._thread.run(self._client.wait, _oldest(newer_than), _as_timeout(timeout))

    def close(self) -> None:
        """Stops serving, and lets go of the values. Those who were reading them go on from others."""
        self._thread.stop()
        self._client.stop_serving()

    def __enter__(self) -> WeightSubscriber:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _one_call(self) -> Iterator[None]:
        if self._in_call.locked():
            raise RuntimeError("another thread is in fetch or wait on this WeightSubscriber")
        with self._in_call:
            yield


def _as_engine(value: object) -> Engine:
    if not isinstance(value, Engine):
        raise wrong_type("engine", "a headrace.Engine", value)
    value._require_open()
    return value


def _as_peer_timeout(value: object) -> float:
    seconds = as_seconds("peer_timeout", value)
    if not 0.1 <= seconds <= 86400:
        raise ValueError(f"peer_timeout must be from 0.1 to 86400 seconds, not {seconds:g}")
    return seconds


def _as_timeout(value: object) -> float | None:
    return None if value is None else as_seconds("timeout", value)


def _oldest(newer_than: object) -> int:
    return 0 if newer_than is None else as_count("newer_than", newer_than, 63) + 1


def _host_facing(address: str) -> str:
    """Gives this host's address on the route to the first of `address`."""
    host, _, port = (part.strip() for part in address.split(",")[0].rpartition(":"))
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(f'address must be the publisher\'s "host:port", not {address!r}')
    failure: Exception | None = None
    try:
        # A name often has an IPv6 address that nobody listens on.
        routes = sorted(socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM))
    except (OSError, UnicodeError) as error:
        routes, failure = [], error
    for family, kind, _, _, target in routes:
        try:
            # Connecting a datagram socket chooses a route, and sends nothing.
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                own: str = probe.getsockname()[0]
            return f"[{own}]" if family == socket.AF_INET6 else own
        except OSError as error:
            failure = error
    raise Error(f"the publisher's host {host} cannot be reached: {failure}")


def _try_to_listen(engine: Engine, host: str) -> Listener | None:
    try:
        return engine.listen(f"{host}:0")
    except Error as error:
        warnings.warn(f"this subscriber serves no other, since it cannot listen: {error}", RuntimeWarning, 3)
        return None


def _without_wildcards(addresses: str, own_host: str) -> str:
    parts = (address.rpartition(":") for address in addresses.split(","))
    return ",".join(f"{own_host if host in ('0.0.0.0', '[::]') else host}:{port}" for host, _, port in parts)
