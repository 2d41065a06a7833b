"""Unpickles what came from another host, where a pickle may call only what is known to be harmless."""
import collections
import datetime
import decimal
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import _codec_reducers as reducers
from . import _native

_NUMPY_SCALAR: Any = np.float64().__reduce__()[0]
# A pickle may set the attributes of an instance of these.
_ATTRIBUTE_HOLDERS = (collections.OrderedDict, collections.UserDict, collections.UserList,
                      types.SimpleNamespace)


def _full_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def _numpy_scalar(dtype: Any, data: Any) -> Any:
    if not isinstance(dtype, np.dtype) or dtype.hasobject or type(data) is not bytes:
        raise _refusal("a NumPy scalar that holds objects")
    return _NUMPY_SCALAR(dtype, data)


def _checked_sparse(layout: Any, members: Any, *rest: Any) -> torch.Tensor:
    """Torch's kernels trust the indices of a sparse tensor, so they are checked, and then out of reach."""
    *indices, values = members
    return reducers.rebuild_sparse(layout, [*map(torch.Tensor.clone, indices), values], *rest, check=True)


def _check_attributes(state: Any) -> None:
    """Refuses special attributes. NumPy would take `__array_interface__` as the address of some memory."""
    for attributes in state if type(state) is tuple else (state,):
        if attributes is not None and type(attributes) is not dict:
            raise _refusal(f"attributes in a {_full_name(type(attributes))}")
        for name in attributes or ():
            if type(name) is not str or name.startswith("__"):
                raise _refusal(f"the attribute {name!r}")


class _TensorClass:
    """Stands for a class of tensor, so that a pickle cannot call it for uninitialised memory."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def _tensor(plain: Any, dtype: Any, names: Any, kind: Any, requires_grad: Any, state: Any) -> Any:
    real_kind = kind.kind if type(kind) is _TensorClass else kind
    if real_kind.__setstate__ is torch.Tensor.__setstate__:
        _check_attributes(state)
    return reducers.rebuild_tensor(plain, dtype, names, real_kind, requires_grad, state)


_ALLOWED: dict[str, Any] = {
    **{_full_name(thing): thing for thing in (
        bool, int, float, complex, list, tuple, dict, set, frozenset, range, slice, *_ATTRIBUTE_HOLDERS,
        collections.defaultdict, collections.deque, collections.Counter, datetime.date, datetime.time,
        datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal, torch.Size, torch.device,
        torch.serialization._get_layout, np.dtype, reducers.rebuild_array, reducers.rebuild_object_array)},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **{_full_name(kind): _TensorClass(kind) for kind in (torch.Tensor, torch.nn.Parameter)},
    # Where these are defined depends on the peer's version of Python or NumPy.
    **{f"{module}.{kind.__name__}": kind for module in ("pathlib", "pathlib._local")
       for kind in (pathlib.PosixPath, pathlib.PurePosixPath)},
    **{f"numpy.{module}.multiarray.scalar": _numpy_scalar for module in ("core", "_core")},
    # From Python 3.13, its constructor could set attributes.
    "types.SimpleNamespace": lambda: types.SimpleNamespace(),
    "builtins.Ellipsis": Ellipsis,
    _full_name(reducers.rebuild_tensor): _tensor,
    _full_name(reducers.rebuild_sparse): _checked_sparse,
}


def _refusal(what: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"a value from another host needs {what}, which is not unpickled by default because that could run "
        "any code. Pass trust_workers=True if you trust that host, or allow a class with "
        "torch.serialization.add_safe_globals")


def _allowed_by_user() -> dict[str, Any]:
    entries: list[Any] = torch.serialization.get_safe_globals()
    pairs = (entry if isinstance(entry, tuple) else (entry, _full_name(entry)) for entry in entries)
    return {name: thing for thing, name in pairs}


def _loaded_named_tuple(module: str, name: str) -> type | None:
    """Finds a named tuple whose construction runs none of the program's code. It imports nothing."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        # `getattr` could make a lazy module import something.
        found = vars(found).get(step) if issubclass(type(found), (types.ModuleType, type)) else None
    if type(found) is not type or not issubclass(found, tuple) or found.__init__ is not object.__init__:
        return None
    constructor = next(base for base in found.__mro__ if "__new__" in vars(base))
    return found if {"_fields", "_field_defaults", "_make"} <= vars(constructor).keys() else None


def _find_class(module: str, name: str) -> Any:
    full_name = f"{module}.{name}"
    if full_name in _ALLOWED:
        return _ALLOWED[full_name]
    found = _loaded_named_tuple(module, name) or _allowed_by_user().get(full_name)
    if found is None:
        raise _refusal(full_name)
    return found


class _QuickUnpickler(pickle.Unpickler):
    """It must not meet the opcode BUILD, which would set attributes of any class, function or tensor."""

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(module, name)


class _StateCheckingUnpickler(pickle._Unpickler):
    """It is written in Python, so it is slower, but it can check what BUILD is applied to."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(module, name)

    def _build(self) -> None:
        target, state = self.stack[-2:]
        kind = type(target)
        if kind not in _ATTRIBUTE_HOLDERS and not any(kind is each for each in _allowed_by_user().values()):
            raise _refusal(f"the state of {_full_name(target if isinstance(target, type) else kind)}")
        if not hasattr(kind, "__setstate__"):
            _check_attributes(state)
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)

    dispatch: dict[int, Callable[[Any], None]] = {  # type: ignore[misc]
        **pickle._Unpickler.dispatch, pickle.BUILD[0]: _build}


def untrusted_unpickler(pickled: bytes) -> Any:
    kind = _StateCheckingUnpickler if _native.pickle_sets_state(pickled) else _QuickUnpickler
    return kind(io.BytesIO(pickled))
