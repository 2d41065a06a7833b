"""Pickles the tensors and arrays that are more than their elements, in terms of ones that are not.

Pickles name the `rebuild_` functions, so a change to one needs a new version of the format. A peer that is
not trusted may call them with any arguments.
"""
import copyreg
import pickle
from typing import Any

import numpy as np
import torch

# The native encoder takes tensors of these types as they are.
_NATIVE_TYPES = frozenset({
    torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32,
    torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64,
    torch.complex128})
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NATIVE_RANK = 32
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_bsr, torch.sparse_csc, torch.sparse_bsc)
_state_of: Any = torch._utils._get_obj_state


class Pickler(pickle.Pickler):
    """Python calls `reducer_override` only for what `persistent_id` did not take."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if type(value) is np.ndarray:
            return _reduce_array(value)
        if isinstance(value, np.dtype):
            return _reduce_dtype(value)
        return NotImplemented


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Gives the elements of a dense host tensor in a form that the native encoder takes, or else None."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        if (not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized
                or tensor.dim() > _NATIVE_RANK):
            return None
        plain = torch.Tensor.detach(tensor)
    if _names_of(plain):
        plain = plain.rename(None)
    plain = plain.clone() if plain._is_zerotensor() else plain.resolve_conj().resolve_neg()
    if plain.numel() != 0 and plain.data_ptr() == 0:
        raise pickle.PicklingError("a tensor has no memory, because its storage was freed")
    return plain if plain.dtype in _NATIVE_TYPES else plain.view(_INTEGER_OF_SIZE[plain.itemsize])


def _names_of(tensor: Any) -> tuple[str | None, ...] | None:
    names = getattr(tensor, "names", ())
    return names if any(names) else None


def _reduce_tensor(tensor: Any) -> Any:
    kind = type(tensor)
    if kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
        return NotImplemented
    if kind in copyreg.dispatch_table:
        return NotImplemented
    plain = plain_tensor(tensor)
    if plain is not None:
        state = _state_of(tensor) or None
        with torch._C.DisableTorchFunctionSubclass():
            return rebuild_tensor, (plain, tensor.dtype, _names_of(tensor), kind, tensor.requires_grad, state)
    if kind is not torch.Tensor or vars(tensor):
        return NotImplemented
    if tensor.layout in _SPARSE_LAYOUTS:
        return _reduce_sparse(tensor.detach(), tensor.requires_grad)
    # Torch pickles the whole storage of a view.
    if not tensor.is_nested and tensor._base is not None:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)
    return NotImplemented


def rebuild_tensor(plain: Any, dtype: Any, names: Any, kind: Any, requires_grad: Any, state: Any) -> Any:
    if type(plain) is not torch.Tensor or not issubclass(kind, torch.Tensor) or not _is_dense_type(dtype):
        raise pickle.UnpicklingError("the encoded value is malformed: a tensor has a wrong type")
    tensor = plain if plain.dtype is dtype else plain.view(dtype)
    if names is not None:
        tensor = tensor.rename(*names)
    tensor = torch.Tensor._make_subclass(kind, tensor, requires_grad)
    if state is not None and kind.__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        vars(tensor).update(attributes or {})
        for name, value in (slots or {}).items():
            if name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
                setattr(tensor, name, value)
    return tensor


def _is_dense_type(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")


def _reduce_sparse(tensor: torch.Tensor, requires_grad: bool) -> Any:
    coalesced = None
    if tensor.layout is torch.sparse_coo:
        members, coalesced = [tensor._indices(), tensor._values()], tensor.is_coalesced()
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        members = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        members = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return rebuild_sparse, (tensor.layout, members, tuple(tensor.shape), coalesced, requires_grad)


def rebuild_sparse(layout: Any, members: Any, shape: Any, coalesced: Any, requires_grad: Any, *,
                   check: bool = False) -> torch.Tensor:
    if layout is torch.sparse_coo:
        indices, values = members
        tensor = torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced,
                                         check_invariants=check)
    else:
        compressed, indices, values = members
        tensor = torch.sparse_compressed_tensor(compressed, indices, values, shape, layout=layout,
                                                check_invariants=check)
    return tensor.requires_grad_(requires_grad)


def _reduce_array(array: Any) -> Any:
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    if array.dtype == object and array.dtype.metadata is None:
        # The elements are set afterwards, as those of a dictionary are, since one may refer to the array.
        return rebuild_object_array, (array.shape, order), None, None, np.ndenumerate(array)
    if array.dtype.hasobject or array.itemsize == 0:
        return NotImplemented
    # A copy of the records themselves would leave their padding uninitialised.
    opaque = array.view(np.dtype((np.void, array.itemsize)))
    return rebuild_array, (opaque.ravel(order).view(np.uint8), array.dtype, array.shape, order)


def rebuild_array(raw: Any, dtype: Any, shape: Any, order: Any) -> Any:
    # Otherwise bytes could become pointers to objects, or the reverse.
    is_bytes = type(raw) is np.ndarray and raw.dtype == np.uint8
    if not is_bytes or not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise pickle.UnpicklingError("the encoded value is malformed: an array has a wrong type")
    return np.frombuffer(raw, dtype).reshape(shape, order=order)


def rebuild_object_array(shape: Any, order: Any) -> Any:
    return np.empty(shape, object, order)


def _reduce_dtype(dtype: Any) -> Any:
    """Describes the type to NumPy's constructor, which checks it. NumPy's own pickle sets it unchecked."""
    if dtype.metadata is not None or dtype.kind not in "biufcmMOSUV" or dtype.isbuiltin == 2:
        return NotImplemented
    if dtype.subdtype is not None:
        return np.dtype, (dtype.subdtype,)
    if dtype.names is None:
        return np.dtype, (dtype.char if dtype.isnative and dtype.kind in "iu" else dtype.str,)
    if dtype.type is not np.void:
        return NotImplemented
    fields = [dtype.fields[name] for name in dtype.names]
    return np.dtype, ({
        "names": dtype.names,
        "formats": [field[0] for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) == 3 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    },)
