"""Reduces samples to a digest that is the same on another host, whose CPU may round floats differently."""
from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

# Every constant here is part of the dataset's identity, so a change needs a new _protocol.VERSION.
_MAX_DEPTH = 8
_MAX_LEAVES = 4096
_MAX_FLOATS = 1 << 16
_WEIGHT_SHIFTS = 4096
_PROJECTIONS = 3
# Floats are compared in relation to their size, but smaller ones as if they were this large.
_SMALL = 1e-3
# The sums of the projections are rounded to this. Rounding errors are some ten thousand times smaller, so
# they seldom carry a sum across a step.
_STEP = 1 / 256

#: These are the keys and positions that lead to a part of a sample.
Path = tuple[str, ...]


class Leaf(NamedTuple):
    #: This must be equal on both hosts.
    exact: str
    #: Floats are reduced to these few numbers, which need only be close.
    projections: tuple[float, ...] = ()
    #: This shows any change in the floats between two fetches on one host.
    checksum: int = 0


#: It has a leaf for each container too, which says what that holds.
Outline = dict[Path, Leaf]


def outline_of(value: Any) -> Outline:
    outline: Outline = {}
    _add(outline, (), value)
    return outline


def digest(passes: Sequence[Sequence[Outline]]) -> str:
    """Each pass has fetched the same samples. A part that varies in one sample is left out of them all."""
    varying: set[Path] = set()
    for other in passes[1:]:
        if len(other) != len(passes[0]):
            varying.add(())
        for first, again in zip(passes[0], other):
            varying.update(path for path, _ in first.items() ^ again.items())
    exact = hashlib.blake2b(digest_size=8)
    sums = numpy.zeros(_PROJECTIONS)
    for number, outline in enumerate(passes[0]):
        for path, leaf in outline.items():
            if any(path[:length] in varying for length in range(len(path) + 1)):
                continue
            exact.update(ascii((number, path, leaf.exact)).encode())
            if leaf.projections:
                sums += (1 + _weights_for((number, path), 1)[:, 0] / 2) * leaf.projections
    # The offset keeps round numbers away from the steps.
    exact.update(ascii([math.floor(each / _STEP + 1 / math.pi) for each in sums]).encode())
    return exact.hexdigest()


def _add(outline: Outline, path: Path, value: Any) -> None:
    if len(outline) >= _MAX_LEAVES or len(path) > _MAX_DEPTH:
        return
    if (leaf := _leaf_of(path, value)) is not None:
        outline[path] = leaf
        return
    parts = _parts_of(value)
    outline[path] = Leaf(_hash(ascii(list(parts)).encode()))
    for key, part in parts.items():
        _add(outline, (*path, key), part)


def _parts_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(sorted(((str(key), part) for key, part in value.items()), key=lambda item: item[0]))
    if isinstance(value, (Sequence, numpy.ndarray)):
        items = value.flat if isinstance(value, numpy.ndarray) else value
        return {str(position): part for position, part in enumerate(items)}
    # Private attributes differ between the versions of a library.
    return {name: part for name, part in sorted(getattr(value, "__dict__", {}).items()) if name[:1] != "_"}


def _leaf_of(path: Path, value: Any) -> Leaf | None:
    """Gives None for a container."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return Leaf(f"{value.dtype} {value.layout}")
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        # NumPy lacks the narrow floats.
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return _array_leaf(path, str(value.dtype), (tensor.float() if narrow else tensor).numpy())
    if isinstance(value, (float, complex)) or hasattr(type(value), "__array_interface__"):
        array = numpy.asarray(value)
        return None if array.dtype.hasobject else _array_leaf(path, array.dtype.str, array)
    if isinstance(value, (bytes, bytearray)):
        return Leaf(_hash(bytes(value)))
    if value is None or isinstance(value, (int, str)):
        return Leaf(_hash(ascii(value).encode()))
    return None


def _array_leaf(path: Path, dtype: str, array: Any) -> Leaf:
    kind = f"{dtype} {array.shape}"
    if array.dtype.kind not in "fc":
        return Leaf(f"{kind} {_hash(array.tobytes())}")
    flat = array.reshape(-1) if array.dtype.kind == "f" else numpy.append(array.real, array.imag)
    # An odd stride meets every channel of an interleaved image sooner.
    floats = flat[::(flat.size // _MAX_FLOATS + 1) | 1].astype(numpy.float64)
    # The clipping keeps the squares finite.
    floats = numpy.nan_to_num(floats, nan=math.pi).clip(-1e100, 1e100)
    norm = math.sqrt((floats * floats).sum())
    floor = _SMALL * math.sqrt(max(floats.size, 1))
    weights = _weights_for(path, floats.size + 1)
    direction = (weights[:, 1:] * floats).sum(axis=1) / (norm + floor)
    projections = direction + weights[:, 0] * math.asinh(norm / floor)
    return Leaf(kind, tuple(projections.tolist()), zlib.crc32(floats.tobytes()))


def _weights_for(key: object, count: int) -> Any:
    shift = zlib.crc32(ascii(key).encode()) % _WEIGHT_SHIFTS
    return _all_weights()[:, shift:shift + count]


@functools.cache
def _all_weights() -> Any:
    """NumPy promises that RandomState's numbers never change."""
    return numpy.random.RandomState(0).uniform(-1, 1, (_PROJECTIONS, _MAX_FLOATS + _WEIGHT_SHIFTS + 1))


def _hash(contents: bytes) -> str:
    return hashlib.blake2b(contents, digest_size=8).hexdigest()
