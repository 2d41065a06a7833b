"""A TCP relay on loopback. It breaks only the connections that go through it, so no link is ever touched."""
import socket
import struct
import threading
from contextlib import suppress


class Relay:
    """Each connection has a thread for each direction."""

    def __init__(self, host: str, port: int) -> None:
        self._target = (host, port)
        self._entrance = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._entrance.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self._entrance.shutdown(socket.SHUT_RDWR)
        self._entrance.close()
        self.reset()
        self.release()

    def hold(self) -> None:
        """Passes nothing on until `release`, as a cut link does."""
        self._flowing.clear()

    def release(self) -> None:
        self._flowing.set()

    def reset(self) -> None:
        """Resets every connection towards both ends. New ones are still accepted."""
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for end in sockets:
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                # This wakes the end's reader and sends no FIN, which the peer would take for a close.
                end.shutdown(socket.SHUT_RD)
            end.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._join(self._entrance.accept()[0])

    def _join(self, near: socket.socket) -> None:
        try:
            far = socket.create_connection(self._target, timeout=5)
        except OSError:
            near.close()
            return
        far.settimeout(None)
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._sockets += [near, far]
        for ends in ((near, far), (far, near)):
            threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source: socket.socket, destination: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self._flowing.wait()
                destination.sendall(data)
        with self._lock, suppress(OSError):
            if destination in self._sockets:
                destination.shutdown(socket.SHUT_WR)
