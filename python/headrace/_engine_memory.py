"""Turns the objects that a program passes into memory that the native module can address, with no copy."""
from __future__ import annotations

import sys
from typing import Any

import numpy as np

from . import _native
from ._arguments import wrong_type
from ._engine_errors import Error

_KINDS = "an array, a tensor, or another object with a buffer or __dlpack__"


def as_memory(name: str, value: Any, *, if_read_only: str | None = None) -> _native.Memory:
    """Takes one object, or a list of them that is addressed end to end.

    `if_read_only` is the reason for refusing read-only memory. With None it is accepted.
    """
    memory = _native.Memory()
    if isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            _append(memory, f"{name}[{index}]", item, if_read_only)
    else:
        _append(memory, name, value, if_read_only)
    return memory


def follow_streams(channel: _native.EngineChannel, memory: _native.Memory) -> None:
    """Has the channel's next request follow PyTorch's current stream on each GPU that has some of the memory.

    The library copies on streams of its own, which do not wait for the program's.
    """
    for device, stream in _current_streams(memory):
        channel.follow(memory, device, stream.cuda_stream)


def wait_for_streams(memory: _native.Memory) -> None:
    """Blocks on the same streams, for memory that a peer may touch at a time of its own choosing."""
    for _, stream in _current_streams(memory):
        stream.synchronize()


def is_tensor(value: object) -> bool:
    # A program that has a tensor has imported torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _current_streams(memory: _native.Memory) -> list[tuple[int, Any]]:
    devices = memory.devices()
    torch = sys.modules.get("torch")
    if not devices or torch is None or not torch.cuda.is_initialized():
        return []
    return [(device, torch.cuda.current_stream(device)) for device in devices]


def _append(memory: _native.Memory, name: str, value: Any, if_read_only: str | None) -> None:
    exported = _export(name, value)
    try:
        read_only = memory.append(exported)
    except (Error, ValueError, BufferError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    if read_only and if_read_only is not None:
        raise ValueError(f"{name} is a read-only {type(value).__name__}, and {if_read_only}")


def _export(name: str, value: Any) -> object:
    """Gives an object that has a buffer, or a DLPack capsule."""
    if isinstance(value, (bytes, bytearray)):
        return value
    if isinstance(value, np.ndarray):
        # A memoryview would refuse the types that have no format letter, such as bfloat16 and dates.
        if value.dtype.hasobject:
            raise TypeError(f"{name} holds Python objects, whose addresses mean nothing to a peer")
        return value
    if is_tensor(value):
        return _export_tensor(name, value)
    try:
        view = memoryview(value)
    except (TypeError, BufferError):
        if not hasattr(value, "__dlpack__"):
            raise wrong_type(name, _KINDS, value) from None
        return _export_dlpack(name, value)
    except ValueError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    if view.format.lstrip("@=<>") == "O":
        raise TypeError(f"{name} holds Python objects, whose addresses mean nothing to a peer")
    return view


def _export_tensor(name: str, tensor: Any) -> object:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be a dense tensor on the CPU or on CUDA, "
                         f"not a {tensor.layout} one on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a conjugated or negated view, whose memory does not hold its values")
    try:
        tensor = tensor.detach()
        # PyTorch 2.7 exports no 8-bit floats.
        if tensor.element_size() == 1 and tensor.is_floating_point():
            tensor = tensor.view(torch.uint8)
        # `__dlpack__` would refuse a tensor that is not on the current GPU.
        return torch.utils.dlpack.to_dlpack(tensor)
    except (RuntimeError, BufferError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from None


def _export_dlpack(name: str, value: Any) -> object:
    try:
        try:
            return value.__dlpack__(max_version=_native.dlpack_version, copy=False)
        except TypeError:
            # The producer is older than DLPack 1.0, and never copies.
            return value.__dlpack__()
    except BufferError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
