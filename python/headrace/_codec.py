"""Carries any Python value from a worker to the trainer.

`pickle` carries the structure. Dense tensors and arrays go beside it, as native/codec_format.hpp describes.
"""
import dataclasses
import functools
import io
import pickle
from collections import UserDict, UserList
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

from . import _native
from ._codec_reducers import Pickler, plain_tensor

# `_native.collate` stands in for these entries of `default_collate_fn_map`.
_STOCK_COLLATION: dict[Any, Any] = {
    torch.Tensor: torch_collate.collate_tensor_fn,
    np.ndarray: torch_collate.collate_numpy_array_fn,
    float: torch_collate.collate_float_fn,
    int: torch_collate.collate_int_fn,
    str: torch_collate.collate_str_fn,
    bytes: torch_collate.collate_str_fn,
    (np.bool_, np.number, np.object_): torch_collate.collate_numpy_scalar_fn,
}


def stacking_collate(samples: Any) -> Any:
    """Collates as `default_collate` does in a worker, but may leave the stacking of a tensor for later.

    Only `encode`, `dumps` and `digest` understand the result. The samples must not change until then.
    """
    functions = torch_collate.default_collate_fn_map
    custom_types: tuple[Any, ...] = ()
    if functions != _STOCK_COLLATION:
        if not _STOCK_COLLATION.items() <= functions.items():
            return torch_collate.default_collate(samples)
        custom_types = tuple(kind for kind in functions if kind not in _STOCK_COLLATION)
    return _native.collate(samples, torch_collate.default_collate, custom_types)


def converting_collate(sample: Any) -> Any:
    """Gives what `default_convert` would, sooner."""
    return _native.convert(sample, torch_collate.default_convert)


def avoid_shared_memory() -> None:
    """Makes `default_collate` stack into ordinary memory, in this whole process.

    In a worker it asks for a new segment of shared memory for each tensor, which only torch's loader needs.
    Only that request is replaced, because the stacking itself casts and lays out differently in a worker.
    """
    def allocate(cls: Any, size: int, *, device: Any = "cpu") -> Any:
        return cls(size, device=device)

    setattr(torch.UntypedStorage, "_new_shared", classmethod(allocate))


def encode(value: Any, out: _native.Outgoing) -> None:
    """Writes the value as a batch. If it cannot be pickled, nothing is written."""
    encoder = _native.Encoder()
    encoder.write(_pickle(value, encoder), out)


def dumps(value: Any) -> bytes:
    encoder = _native.Encoder()
    return encoder.to_bytes(_pickle(value, encoder))


def loads(data: bytes | bytearray | memoryview, trusted: bool) -> Any:
    return _unpickle(*_native.unpack_bytes(bytes(data)), trusted)


class Decoder:
    """Decodes the batches of one loader.

    A tensor or array of 64 KiB or more is a view of its batch, and a smaller one is a copy. If one view
    outlives another of the same batch, later decodes free the memory of the dead one.
    """

    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._unpacker = _native.Unpacker()

    def decode(self, batch: _native.Incoming) -> Any:
        return _unpickle(*self._unpacker.unpack(batch), self._trusted)

    def close(self) -> None:
        """Says that no batch will follow, so that each view is freed as it dies. Living views stay valid."""
        self._unpacker.close()


def digest(value: Any) -> int:
    """Gives 64 bits that are the same for equal values, in any process.

    It samples 512 bytes of each tensor, and skips objects that it does not know. So unequal values may agree.
    """
    return _native.digest(value, _contents)


def _pickle(value: Any, encoder: _native.Encoder) -> bytes:
    file = io.BytesIO()
    pickler: Any = Pickler(file, 5)
    pickler.persistent_id = encoder.persistent_id()
    pickler.dump(value)
    return file.getvalue()


class _TrustingUnpickler(pickle.Unpickler):
    """Python 3.13.0 lets `persistent_load` be set only on an instance of a subclass."""


@functools.cache
def _untrusted() -> Any:
    """Only remote workers need this import, which is slow."""
    from ._codec_untrusted import untrusted_unpickler

    return untrusted_unpickler


def _unpickle(pickled: bytes, parts: list[Any], trusted: bool) -> Any:
    unpickler: Any = _TrustingUnpickler(io.BytesIO(pickled)) if trusted else _untrusted()(pickled)
    unpickler.persistent_load = parts.__getitem__
    return unpickler.load()


def _contents(value: Any) -> Any:
    """Gives what to digest in place of a value that `_native.digest` does not know, or None to skip it."""
    if isinstance(value, torch.Tensor):
        return plain_tensor(value)
    # Another subclass may hide some of its elements.
    if type(value) in (np.ndarray, np.memmap):
        return _array_contents(np.asarray(value))
    if isinstance(value, np.generic):
        return value.item() if value.dtype.char not in "gGV" else None
    if isinstance(value, (UserDict, UserList)):
        return value.data
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, (list, tuple)):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare]
    return None


def _array_contents(array: Any) -> Any:
    if array.dtype.kind in "SUO":
        return array.flat[:64].tolist()
    # A long double has padding, and a record may have.
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return None
    return np.require(array, array.dtype.name, "A").view(array.dtype.name)
