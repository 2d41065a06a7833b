"""The connection between two hosts' runs: JSON messages, each signed with the shared key and its number."""
import hmac
import json
import secrets
import socket
import struct
import time
from typing import Any

VERSION = 1
GREETING = struct.Struct("!16sI32s")
MAGIC = b"headrace-qualify"
HEADER = struct.Struct("!I32s")
HANDSHAKE_S = 5
MOST_BYTES = 32 << 20

Message = dict[str, Any]


class PeerLost(Exception):
    pass


class Wire:
    def __init__(self, connection: socket.socket, key: bytes, dialled: bool) -> None:
        """Throws PeerLost unless the other end proves that it has the key."""
        self._socket = connection
        self._signs_as, self._checks_as = (b"dialler", b"listener") if dialled else (b"listener", b"dialler")
        self._sent = self._received = 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.monotonic() + HANDSHAKE_S

        own_nonce = secrets.token_bytes(32)
        self._write(GREETING.pack(MAGIC, VERSION, own_nonce))
        magic, version, nonce = GREETING.unpack(self._read(GREETING.size, deadline))
        if magic != MAGIC:
            raise PeerLost("the other end is not qualify")
        if version != VERSION:
            raise PeerLost(f"the other end speaks version {version} of the protocol, and this one {VERSION}")
        self._key = hmac.digest(key, own_nonce + nonce if dialled else nonce + own_nonce, "sha256")

        # The dialler goes first, so that a stranger gets nothing to try keys against.
        if dialled:
            self._write(self._code(self._signs_as, 0, b""))
        try:
            proof = self._read(32, deadline)
        except PeerLost as error:
            raise PeerLost(f"{error}; check that both ends have the same key") from error
        if not hmac.compare_digest(proof, self._code(self._checks_as, 0, b"")):
            raise PeerLost("the other end has another key")
        if not dialled:
            self._write(self._code(self._signs_as, 0, b""))

    def local_host(self) -> str:
        return str(self._socket.getsockname()[0])

    def remote_host(self) -> str:
        return str(self._socket.getpeername()[0])

    def send(self, **message: object) -> None:
        body = json.dumps(message).encode()
        self._sent += 1
        self._write(HEADER.pack(len(body), self._code(self._signs_as, self._sent, body)) + body)

    def receive(self, deadline: float) -> Message:
        size, code = HEADER.unpack(self._read(HEADER.size, deadline))
        if size > MOST_BYTES:
            raise PeerLost(f"the other end announced a message of {size} bytes")
        body = self._read(size, deadline)
        self._received += 1
        if not hmac.compare_digest(code, self._code(self._checks_as, self._received, body)):
            raise PeerLost("a message was changed on its way")
        try:
            return dict(json.loads(body))
        except (ValueError, TypeError) as error:
            raise PeerLost("the other end sent a malformed message") from error

    def _code(self, role: bytes, number: int, body: bytes) -> bytes:
        return hmac.digest(self._key, role + struct.pack("!Q", number) + body, "sha256")

    def _write(self, data: bytes) -> None:
        try:
            self._socket.settimeout(2 * HANDSHAKE_S)
            self._socket.sendall(data)
        except OSError as error:
            raise PeerLost(f"cannot write to the other end: {error}") from error

    def _read(self, size: int, deadline: float) -> bytes:
        data = bytearray()
        while len(data) < size:
            try:
                self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
                more = self._socket.recv(min(size - len(data), 1 << 20))
            except OSError as error:
                raise PeerLost(f"the other end did not answer: {error}") from error
            if not more:
                raise PeerLost("the other end closed the connection")
            data += more
        return bytes(data)
