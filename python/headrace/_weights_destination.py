"""Where the bytes of a version go in a subscriber's state_dict."""
from __future__ import annotations

import bisect
import itertools

import numpy as np

from . import _native
from ._weights_protocol import (DIGEST_BYTES, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, Entry, Manifest, from_fields,
                                violation)
from ._weights_tensors import Bytes, Value


class Destination:
    """Matches a state_dict to a manifest. Making it changes no value.

    `regions`, end to end, take the version's bytes. Each is a value's own memory if it can be. The others are
    staged: they get a host array, from which `finish` fills them.
    """

    def __init__(self, values: dict[str, Value], manifest: Manifest) -> None:
        entries: list[Entry] = [from_fields(Entry, fields) for fields in manifest.tensors]
        _require_same_tensors(values, entries, manifest.version)
        self.version = manifest.version
        self._values = values
        # Filling a value also fills those that are tied to it at both ends.
        entries = [entry for entry in entries if values[entry.name].nbytes and not self._is_tied(entry)]
        self._overlapping = _overlapping({entry.name: values[entry.name] for entry in entries})
        self._staged: dict[str, Bytes] = {}
        regions: dict[str, Bytes] = {}
        for entry in entries:
            if entry.tied_to is None:
                regions[entry.name] = self._region_for(entry.name)
            elif entry.tied_to in regions and regions[entry.tied_to].size == values[entry.name].nbytes:
                self._staged[entry.name] = regions[entry.tied_to]
            else:
                raise violation(entry)
        self.regions = list(regions.values())
        self._offsets = [0, *itertools.accumulate(region.size for region in self.regions)]

        self.chunk_bytes = manifest.chunk_bytes
        if not MIN_CHUNK_BYTES <= self.chunk_bytes <= MAX_CHUNK_BYTES:
            raise violation(f"chunks of {self.chunk_bytes} bytes")
        self.chunks = -(-self._offsets[-1] // self.chunk_bytes)
        self._digests = manifest.digests
        if len(self._digests) != 2 * DIGEST_BYTES * self.chunks:
            raise violation("too few or many digests")

    def pieces(self, chunk: int) -> list[Bytes]:
        """Gives the parts of the regions that make a chunk."""
        start = chunk * self.chunk_bytes
        end = min(start + self.chunk_bytes, self._offsets[-1])
        indices = range(bisect.bisect_right(self._offsets, start) - 1, bisect.bisect_left(self._offsets, end))
        return [self.regions[i][max(start - self._offsets[i], 0):end - self._offsets[i]] for i in indices]

    def matches_digest(self, chunk: int) -> bool:
        digest = _native.digest_chunk(self.pieces(chunk)).hex()
        return self._digests.startswith(digest, len(digest) * chunk)

    def finish(self) -> None:
        """Call it on the caller's thread, so that copies to a GPU are on the caller's stream."""
        for name, data in self._staged.items():
            self._values[name].copy_from(data)
        for name, other in self._overlapping.items():
            held = np.empty_like(self._staged[name])
            self._values[name].copy_to(held)
            if not np.array_equal(held, self._staged[name]):
                raise ValueError(f"state_dict[{name!r}] shares memory with state_dict[{other!r}], "
                                 f"but version {self.version} has other values in each")

    def _is_tied(self, entry: Entry) -> bool:
        twin = None if entry.tied_to is None else self._values.get(entry.tied_to)
        return twin is not None and twin.view == self._values[entry.name].view

    def _region_for(self, name: str) -> Bytes:
        value = self._values[name]
        region = None if name in self._overlapping else value.own_bytes()
        if region is None:
            region = self._staged[name] = np.empty(value.nbytes, np.uint8)
        return region


def _require_same_tensors(values: dict[str, Value], entries: list[Entry], version: int) -> None:
    published = {entry.name for entry in entries}
    if len(published) != len(entries):
        raise violation("two tensors of one name")
    if not all(entry.dtype.isprintable() for entry in entries):
        raise violation("control characters in a dtype")
    unpublished = [f"{name!r} is not published" for name in values if name not in published]
    missing = [f"{entry.name!r} is missing here" for entry in entries if entry.name not in values]
    # The two kinds alternate, so that the first few show how the names differ, as by a prefix.
    faults = [fault for pair in itertools.zip_longest(unpublished, missing) for fault in pair if fault]
    for entry in entries:
        value = values.get(entry.name)
        if value is not None and (value.dtype, value.shape) != (entry.dtype, entry.shape):
            faults.append(f"{entry.name!r} is {value.dtype} {value.shape} here, "
                          f"and is published as {entry.dtype} {entry.shape}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(f"state_dict does not fit version {version}: {'; '.join(faults[:5])}{more}")


def _overlapping(values: dict[str, Value]) -> dict[str, str]:
    """Finds the values that may share memory with another, and names one such other for each."""
    found: dict[str, str] = {}
    furthest = None
    for name in sorted(values, key=lambda name: (values[name].device, values[name].start)):
        value = values[name]
        if furthest is None or values[furthest].device != value.device:
            furthest = name
            continue
        if value.start < values[furthest].end:
            found[name] = furthest
            found.setdefault(furthest, name)
        if value.end > values[furthest].end:
            furthest = name
    return found
