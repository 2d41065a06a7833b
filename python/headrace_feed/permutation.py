from typing import overload

from headrace import _native as native
from headrace._arguments import as_count


class Permutation:
    """A shuffle of range(size) with no table, the same as the C++ library's."""

    def __init__(self, size: int, seed: int, epoch: int = 0) -> None:
        self._positions = range(as_count("size", size))
        self._native = native.Permutation(size, as_count("seed", seed), as_count("epoch", epoch))

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, at: int) -> int: ...

    @overload
    def __getitem__(self, at: slice) -> list[int]: ...

    def __getitem__(self, at: int | slice) -> int | list[int]:
        if isinstance(at, slice):
            return list(map(self._native.at, self._positions[at]))
        return self._native.at(self._positions[at])
