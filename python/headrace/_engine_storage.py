"""Stops a tensor's storage from being freed by `resize_`, as FSDP does, while a window or a list needs it.

PyTorch's own flag for this cannot be cleared, so it would break FSDP after the window was revoked too. A
storage has one Python object, so an attribute of that object hides the method for as long as is needed.
"""
from __future__ import annotations

from typing import Any, NoReturn

from ._engine_memory import is_tensor

# The attribute of a storage that has a key for each of its guards.
_GUARDS = "_headrace_guards"


class ResizeGuard:
    """Guards the tensors among `memory` until it is released or dropped. Any thread may do either."""

    def __init__(self, memory: Any) -> None:
        self._storages: list[Any] = []
        for item in memory if isinstance(memory, (list, tuple)) else [memory]:
            if is_tensor(item):
                self._guard(item.untyped_storage())

    def release(self) -> None:
        storages, self._storages = self._storages, []
        for storage in storages:
            guards = vars(storage).get(_GUARDS, set())
            guards.discard(id(self))
            if not guards:
                vars(storage).pop("resize_", None)
            # A finaliser can take no lock, so another guard may have come meanwhile.
            if guards:
                storage.resize_ = _refuse

    def __del__(self) -> None:
        # Ctrl-C may have ended __init__ early.
        if hasattr(self, "_storages"):
            self.release()

    def _guard(self, storage: Any) -> None:
        self._storages.append(storage)
        vars(storage).setdefault(_GUARDS, set()).add(id(self))
        storage.resize_ = _refuse


def _refuse(size: int) -> NoReturn:
    raise RuntimeError(f"this storage cannot be resized to {size} bytes while headrace uses its memory; "
                       "first revoke each Window and drop each PieceList that has it")
