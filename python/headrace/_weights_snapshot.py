"""The publisher's copy of one version, which the trainer's later steps cannot change."""
from __future__ import annotations

import numpy as np

from . import _native
from ._engine import Engine
from ._weights_protocol import Entry, Manifest, chunk_bytes_for, encode
from ._weights_tensors import Value


class Layout:
    """Puts a state_dict's values end to end. Tied values are there once."""

    def __init__(self, values: dict[str, Value]) -> None:
        self.entries: list[Entry] = []
        self.stored: list[Value] = []
        first_names: dict[object, str] = {}
        # With the widest elements first, every value is aligned and no padding is needed.
        for name, value in sorted(values.items(), key=lambda item: -item[1].item_bytes):
            tied_to = first_names.get(value.view)
            self.entries.append(Entry(name, value.dtype, value.shape, tied_to))
            if tied_to is None and value.nbytes > 0:
                first_names[value.view] = name
                self.stored.append(value)
        self.nbytes = sum(value.nbytes for value in self.stored)


class Snapshot:
    """Its memory stays exposed while it is overwritten. A late reader finds that by the digests."""

    def __init__(self, engine: Engine, nbytes: int) -> None:
        self.nbytes = nbytes
        memory = engine.allocate(max(nbytes, 1))
        self._data = np.frombuffer(memory, np.uint8)[:nbytes]
        self._window = engine.expose(memory, "read")
        self.token = self._window.token.hex()

    def fill(self, layout: Layout, version: int) -> tuple[bytes, int]:
        """Gives the encoded manifest, and the number of chunks."""
        offset = 0
        for value in layout.stored:
            value.copy_to(self._data[offset:offset + value.nbytes])
            offset += value.nbytes
        step = chunk_bytes_for(self.nbytes)
        digests = [_native.digest_chunk([self._data[start:start + step]])
                   for start in range(0, self.nbytes, step)]
        return encode(Manifest(version, layout.entries, step, b"".join(digests).hex())), len(digests)

    def close(self) -> None:
        self._window.revoke()
