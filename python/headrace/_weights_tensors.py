"""The values of a state_dict, which are PyTorch tensors or NumPy arrays, seen as bytes."""
from __future__ import annotations

import abc
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._arguments import wrong_type
from ._engine_memory import is_tensor

# A NumPy array of uint8, contiguous and of one dimension.
Bytes = Any


class Value(abc.ABC):
    """One value. Its bytes are its elements in row-major order, whatever its strides."""

    def __init__(self, dtype: str, item_bytes: int, shape: tuple[int, ...], strides: tuple[int, ...],
                 device: str, address: int) -> None:
        self.dtype = dtype
        self.item_bytes = item_bytes
        self.shape = list(shape)
        self.nbytes = math.prod(shape) * item_bytes
        self.device = device
        steps = [(extent, stride) for extent, stride in zip(shape, strides) if extent > 1]
        self.repeats_elements = self.nbytes > 0 and any(stride == 0 for _, stride in steps)
        # Tied values have equal views.
        self.view: tuple[object, ...] = (device, address, dtype, shape, tuple(steps))
        # All its elements lie from `start` to `end`.
        self.start = address + sum((extent - 1) * stride for extent, stride in steps if stride < 0)
        self.end = address + sum((extent - 1) * stride for extent, stride in steps if stride > 0) + item_bytes

    @abc.abstractmethod
    def own_bytes(self) -> Bytes | None:
        """Gives its memory, if that is on the host and in row-major order."""

    @abc.abstractmethod
    def copy_to(self, data: Bytes) -> None: ...

    @abc.abstractmethod
    def copy_from(self, data: Bytes) -> None: ...


class _Array(Value):
    def __init__(self, label: str, array: Any, writable: bool) -> None:
        if array.dtype.hasobject or array.dtype.fields is not None or not array.dtype.isnative:
            raise ValueError(f"{label} must hold plain numbers in this host's byte order, not {array.dtype}")
        if writable and not array.flags.writeable:
            raise ValueError(f"{label} is read-only, and fetch writes to it")
        super().__init__(array.dtype.name, array.itemsize, array.shape, array.strides, "cpu",
                         array.ctypes.data)
        self._array = np.asarray(array)

    def own_bytes(self) -> Bytes | None:
        return self._array.reshape(-1).view(np.uint8) if self._array.flags.c_contiguous else None

    def copy_to(self, data: Bytes) -> None:
        np.copyto(self._shaped(data), self._array)

    def copy_from(self, data: Bytes) -> None:
        np.copyto(self._array, self._shaped(data))

    def _shaped(self, data: Bytes) -> Any:
        return data.view(self._array.dtype).reshape(self.shape)


class _Tensor(Value):
    def __init__(self, label: str, tensor: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or \
                torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{label} must be a plain tensor, not a {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            raise ValueError(f"{label} must be a dense tensor, not a sparse, quantized, nested or meta one")
        item_bytes = tensor.element_size()
        super().__init__(str(tensor.dtype).removeprefix("torch."), item_bytes, tuple(tensor.shape),
                         tuple(stride * item_bytes for stride in tensor.stride()), str(tensor.device),
                         tensor.data_ptr())
        self._tensor = tensor.detach()
        self._holds_its_values = not (tensor.is_conj() or tensor.is_neg())
        self.view += (tensor.is_conj(), tensor.is_neg())

    def own_bytes(self) -> Bytes | None:
        if self.device != "cpu" or not self._tensor.is_contiguous() or not self._holds_its_values:
            return None
        return self._tensor.as_strided([self._tensor.numel()], [1]).view(self._torch.uint8).numpy()

    def copy_to(self, data: Bytes) -> None:
        self._shaped(data).copy_(self._tensor)

    def copy_from(self, data: Bytes) -> None:
        # A tensor that was made in this mode can be changed in no other.
        with self._torch.inference_mode():
            self._tensor.copy_(self._shaped(data))

    def _shaped(self, data: Bytes) -> Any:
        return self._torch.from_numpy(data).view(self._tensor.dtype).view(self.shape)


def values_of(state_dict: object, *, writable: bool) -> dict[str, Value]:
    if not isinstance(state_dict, Mapping):
        raise wrong_type("state_dict", "a mapping such as model.state_dict() gives", state_dict)
    values: dict[str, Value] = {}
    for name, item in state_dict.items():
        if not isinstance(name, str):
            raise wrong_type("each key of state_dict", "a string", name)
        label = f"state_dict[{name!r}]"
        if isinstance(item, np.ndarray):
            values[name] = _Array(label, item, writable)
        elif is_tensor(item):
            values[name] = _Tensor(label, item)
        else:
            raise wrong_type(label, "a tensor or a NumPy array", item)
        if writable and values[name].repeats_elements:
            raise ValueError(f"{label} is an expanded view, whose elements cannot take different values")
    return values
