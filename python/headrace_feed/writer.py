"""How a worker's callback builds a batch."""
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any

from headrace import _native as native
from headrace._arguments import as_flag, as_text, wrong_type
import numpy


class BatchWriter:
    """Builds one batch, inside the callback and on its thread. It takes numpy arrays and CPU tensors."""

    def __init__(self, writer: native.Writer) -> None:
        self._native = writer
        self._written = False

    def add(self, name: str, array: Any) -> None:
        """Copies the array into the batch. A strided one is made contiguous."""
        self._native.add(as_text("name", name), *_flatten(array))
        self._written = True

    def empty(self, name: str, shape: int | Iterable[int], dtype: Any) -> Any:
        """Send memory to fill, not zeroed: a tensor for a torch dtype, and otherwise a numpy array.

        The batch gets what it holds when the callback returns. If anything still refers to it then, it is
        copied, and remains a valid array that no batch depends on.
        """
        extents = _extents_of(shape)
        count = math.prod(extents)
        torch = sys.modules.get("torch")
        if torch and isinstance(dtype, torch.dtype):
            room = self._room(name, _name_of(dtype), extents, count * dtype.itemsize)
            if count == 0:
                return torch.empty(extents, dtype=dtype, device="cpu")
            return torch.frombuffer(room, dtype=dtype).view(extents)
        dtype = numpy.dtype(dtype).newbyteorder("=")
        room = self._room(name, dtype.name, extents, count * dtype.itemsize)
        return numpy.frombuffer(room, dtype).reshape(extents)

    def add_jagged(self, name: str, values: Any, offsets: Any, *, deduplicate: bool = False) -> None:
        """Rows of differing lengths: row i is values[offsets[i]:offsets[i + 1]].

        With `deduplicate`, equal rows are sent once. The trainer reads them with Batch.jagged.
        """
        value_type, value_shape, value_bytes = _flatten(values)
        offset_type, offset_shape, offset_bytes = _flatten(offsets)
        if len(value_shape) != 1 or len(offset_shape) != 1:
            raise ValueError(f"the values and offsets of {name!r} must have one dimension")
        if offset_type not in ("int32", "int64"):
            raise TypeError(f"the offsets of {name!r} must be int32 or int64, not {offset_type}")
        self._native.add_jagged(as_text("name", name), value_type, value_bytes,
                                offset_bytes.view(offset_type), as_flag("deduplicate", deduplicate))
        self._written = True

    def _room(self, name: str, dtype: str, extents: tuple[int, ...], size: int) -> Any:
        # A size that is clipped is still too large for any pool.
        room = self._native.room(as_text("name", name), dtype, extents, min(size, sys.maxsize))
        self._written = True
        return room

    def _finish(self, returned: object) -> None:
        if returned is not None and not self._written:
            raise TypeError(f"make returned a {type(returned).__name__} and wrote nothing; "
                            "it must call writer.add, writer.empty or writer.add_jagged")
        self._native.finish()


def _extents_of(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise wrong_type("shape", "an integer or a list of integers", shape) from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"the shape {extents} is negative")
    if any(extent > sys.maxsize for extent in extents):
        raise ValueError(f"the shape {extents} is too large")
    return extents


def _name_of(torch_dtype: object) -> str:
    return str(torch_dtype).removeprefix("torch.")


def _flatten(array: Any) -> tuple[str, tuple[int, ...], Any]:
    """Its element type, its shape, and its bytes in row-major order."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        if array.device.type != "cpu" or array.layout != torch.strided:
            raise TypeError(f"a tensor must be dense and on the CPU, not {array.layout} on {array.device}")
        dense = array.detach().resolve_conj().resolve_neg().contiguous()
        # A contiguous tensor of one element may have any stride, which view() refuses.
        flat = dense.as_strided((dense.numel(),), (1,))
        return _name_of(array.dtype), tuple(array.shape), flat.view(torch.uint8).numpy()
    array = numpy.asarray(array)
    if array.dtype.hasobject:
        raise TypeError("a batch cannot hold Python objects")
    dense = numpy.asarray(array, array.dtype.newbyteorder("="), order="C")
    return dense.dtype.name, dense.shape, dense.reshape(-1).view(numpy.uint8)
