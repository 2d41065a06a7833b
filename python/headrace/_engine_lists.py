"""Lists of scattered pieces, made from arrays of integers."""
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _native
from ._arguments import as_count, wrong_type
from ._engine_errors import BadPieceError
from ._engine_memory import as_memory, is_tensor
from ._engine_storage import ResizeGuard


class PieceList:
    """Pieces of local memory, each with its place in a peer's window, for `Channel.write` and `Channel.read`.

    Piece i is `sizes[i]` bytes, at `local_offsets[i]` in `memory` and at `remote_offsets[i]` in the window.
    `sizes` may be one number for all. `memory` is one object or a list of them, which the offsets address end
    to end.

    The list copies the numbers and keeps the memory alive. It never changes, and any number of requests may
    use it, on any channels and threads.
    """

    __slots__ = ("_fault", "_memory", "_native", "_resize_guard")

    def __init__(self, memory: Any, local_offsets: Any, remote_offsets: Any, sizes: Any) -> None:
        local = _as_column("local_offsets", local_offsets)
        if not hasattr(sizes, "__len__") or getattr(sizes, "ndim", None) == 0:
            sizes = np.full(len(local), as_count("sizes", sizes), np.uint64)
        remote, lengths = _as_column("remote_offsets", remote_offsets), _as_column("sizes", sizes)
        _require_equal_lengths(local_offsets=local, remote_offsets=remote, sizes=lengths)
        self._memory = as_memory("memory", memory)
        self._native = _native.PieceList(self._memory, local, remote, lengths)
        self._resize_guard = ResizeGuard(memory)
        self._fault = self._find_fault(lambda piece: int(local[piece]) + int(lengths[piece]))

    @classmethod
    def blocks(cls, memory: Any, local_blocks: Any, remote_blocks: Any, block_size: int) -> PieceList:
        """Pairs block `local_blocks[i]` of `memory` with block `remote_blocks[i]` of the window."""
        local, remote = _as_column("local_blocks", local_blocks), _as_column("remote_blocks", remote_blocks)
        _require_equal_lengths(local_blocks=local, remote_blocks=remote)
        block_size = as_count("block_size", block_size)
        if block_size == 0:
            raise ValueError("block_size must be at least 1")
        made = cls.__new__(cls)
        made._memory = as_memory("memory", memory)
        made._native = _native.PieceList.blocks(made._memory, local, remote, block_size)
        made._resize_guard = ResizeGuard(memory)
        made._fault = made._find_fault(lambda piece: (int(local[piece]) + 1) * block_size)
        return made

    def __len__(self) -> int:
        return self._native.pieces()

    @property
    def nbytes(self) -> int:
        """The sum of the pieces' sizes."""
        return self._native.bytes()

    def __repr__(self) -> str:
        return f"<headrace.PieceList of {len(self)} pieces, {self.nbytes} bytes>"

    def _find_fault(self, local_end: Callable[[int], int]) -> tuple[int, str] | None:
        """Gives the first piece that no window could take, and why."""
        piece = self._native.first_invalid()
        if piece is None:
            return None
        size = self._memory.size()
        if local_end(piece) > size:
            return piece, f"it passes the end of the list's own memory, which has {size} bytes"
        return piece, "its place in the window overflows 64 bits"


def _as_column(name: str, values: Any) -> Any:
    """Gives a contiguous and aligned array of uint64, which is a view where the values are laid out so."""
    try:
        array = np.asarray(values.detach().cpu() if is_tensor(values) else values)
    except (TypeError, ValueError):
        raise wrong_type(name, "an array or a list of integers", values) from None
    if array.ndim == 0:
        raise wrong_type(name, "an array or a list of integers", values)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not the shape {array.shape}")
    # NumPy gives an empty list a type of floats.
    if array.size == 0:
        return np.empty(0, np.uint64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers of at most 64 bits, not {array.dtype}")
    if array.dtype.kind == "i" and array.min() < 0:
        piece = int(np.argmax(array < 0))
        raise BadPieceError(f"{name}[{piece}] is {array[piece]}, which is negative", "out_of_range", piece)
    if array.dtype == np.int64:
        array = array.view(np.uint64)
    return np.require(array, np.uint64, ("C", "A"))


def _require_equal_lengths(**columns: Any) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"the arrays must have one entry for each piece, but {lengths}")
