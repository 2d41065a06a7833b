"""Pins each batch and moves it to a device, as a loader's `pin_memory` and `device` ask."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data._utils import pin_memory as torch_pinning

from . import _native


class Placement:
    """Belongs to one iterator of a loader, and to the trainer's thread."""

    def __init__(self, pin_memory: bool, device: str | torch.device | int | None, pin_memory_device: str):
        self._pins, self._pin_device = _choose_pinning(pin_memory, pin_memory_device)
        self._device = None if device is None else torch.device(device)
        self._uploader = _Uploader(self._device) if self._device and self._device.type == "cuda" else None
        #: Whether the native loader is to pin the batches where they lie.
        self.pins_in_place = self._pins and _pins_for_cuda(self._pin_device) and _can_pin_in_place()

    def place(self, value: Any) -> Any:
        if self._pins:
            # A tensor that is pinned already is not copied.
            value = torch_pinning.pin_memory(value, self._pin_device)
        if self._uploader is not None:
            return self._uploader.upload(value)
        if self._device is not None:
            return _map_movable(lambda item: item.to(self._device), value)
        return value

    def close(self) -> None:
        if self._uploader is not None:
            self._uploader.close()


def _choose_pinning(pin_memory: bool, pin_memory_device: str) -> tuple[bool, str | None]:
    """Says whether to pin and for which device, with the warnings that the installed torch gives."""
    if pin_memory_device and torch.__version__ < "2.9":
        if not pin_memory:
            warnings.warn("'pin_memory_device' is set but 'pin_memory' is not, so nothing is pinned")
        return pin_memory, pin_memory_device
    if not pin_memory:
        return False, None
    if pin_memory_device:
        warnings.warn("pin_memory_device is deprecated and ignored; the current accelerator is used")
    if not torch.accelerator.is_available():
        # Programs filter torch's warning by these first words.
        warnings.warn("'pin_memory' argument is set as true but no accelerator is found; nothing is pinned")
        return False, None
    return True, None


def _pins_for_cuda(pin_device: str | None) -> bool:
    return bool(torch.cuda.is_available()) and (pin_device is None or pin_device.startswith("cuda"))


@functools.cache
def _can_pin_in_place() -> bool:
    # This makes a CUDA context if there is none, as pinning the first batch would.
    torch.empty(1, device="cpu").pin_memory()
    return _native.can_pin_in_place()


class _Uploader:
    """Copies batches to one GPU on a stream of its own, so that a copy overlaps the step before it."""

    def __init__(self, device: torch.device):
        if not torch.cuda.is_available():
            raise RuntimeError(f"the loader's device is '{device}', but torch finds no CUDA device")
        self._stream: Any = torch.cuda.Stream(device)
        self._device: torch.device = self._stream.device
        # Each event ends the copies from those host tensors, which must live until then.
        self._copying: collections.deque[tuple[Any, list[torch.Tensor]]] = collections.deque()

    def upload(self, value: Any) -> Any:
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        current = torch.cuda.current_stream(self._device)
        sources: list[torch.Tensor] = []

        def move(item: Any) -> Any:
            if not _is_plain_host_tensor(item):
                return item.to(self._device)
            sources.append(item)
            with torch.cuda.stream(self._stream):
                moved = item.to(self._device, non_blocking=True)
            # Without this, its memory could go to the next copy while the current stream still read it.
            moved.record_stream(current)
            return moved

        try:
            return _map_movable(move, value)
        finally:
            copied = self._stream.record_event()
            self._copying.append((copied, sources))
            current.wait_event(copied)

    def close(self) -> None:
        if self._copying:
            self._stream.synchronize()
            self._copying.clear()


def _is_plain_host_tensor(item: Any) -> bool:
    return (type(item) is torch.Tensor and item.device.type == "cpu" and item.layout == torch.strided
            and not item.is_quantized and not item.is_nested)


def _map_movable(move: Callable[[Any], Any], value: Any) -> Any:
    """Applies `move` to each tensor, and to anything else with a `to` method. Containers keep their types."""
    if isinstance(value, Mapping):
        moved = {key: _map_movable(move, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return _rebuild(value, moved)
        mapping = copy.copy(value)
        for key, item in moved.items():
            mapping[key] = item
        return mapping
    # This comes before tuples, since a PackedSequence is one that keeps a part on the host.
    if callable(getattr(type(value), "to", None)):
        return move(value)
    if isinstance(value, tuple):
        items = [_map_movable(move, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else _rebuild(value, items)
    if isinstance(value, (list, collections.deque, collections.UserList)):
        sequence = copy.copy(value)
        for index, item in enumerate(value):
            sequence[index] = _map_movable(move, item)
        return sequence
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _map_movable(move, getattr(value, field.name)))
        return record
    return value


def _rebuild(original: Any, contents: Any) -> Any:
    """Puts the contents in an immutable container of the original's type, if that can be made from them."""
    try:
        return type(original)(contents)
    except TypeError:
        return contents
