"""Looks over the attributes of the user's objects in bounded time, and calls none of their methods."""
from __future__ import annotations

import collections
import ctypes
import dis
import functools
import io
import itertools
import logging
import multiprocessing.connection
import multiprocessing.queues
import pathlib
import queue
import socket
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

_MAX_PARTS = 2000
_MAX_DEPTH = 6
_MAX_ITEMS = 32

_EMPTY_CELL = types.CellType()
_CONTAINERS = (list, tuple, set, frozenset, dict)
_ONE_SHOT = (Iterator, io.IOBase, socket.socket, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue,
             multiprocessing.queues.SimpleQueue, multiprocessing.connection.Connection)


def holds_one_shot_source(dataset: Any) -> bool:
    """Says whether reading the stream, even in a forked process, might use up what it reads."""
    return any(isinstance(part, _ONE_SHOT) and not isinstance(part, torch.utils.data.IterableDataset)
               for part in _reachable(dataset))


def snapshot(value: Any) -> list[Any]:
    """It changes when an attribute does, as by set_epoch. It keeps no large object alive."""
    return [(id(type(part)), _state_of(part)) for part in _reachable(value)]


def held_by_functions(root: Any) -> Iterator[tuple[types.FunctionType, Any]]:
    """Gives each function that it holds, with each object in that one's closure, defaults or used globals."""
    for function in _reachable(root):
        if isinstance(function, types.FunctionType):
            named = [function.__globals__.get(step.argval) for step in dis.get_instructions(function)
                     if step.opname == "LOAD_GLOBAL"]
            for held in (function, function.__defaults__, function.__kwdefaults__, *named):
                yield from ((function, part) for part in _reachable(held))


def _reachable(root: Any) -> Iterator[Any]:
    """The nearest come first."""
    waiting = collections.deque([(root, 0)])
    for _ in range(_MAX_PARTS):
        if not waiting:
            return
        part, depth = waiting.popleft()
        yield part
        if depth < _MAX_DEPTH:
            waiting.extend((child, depth + 1) for child in _children(part))


def _children(value: Any) -> Iterable[Any]:
    if type(value) in _CONTAINERS or isinstance(value, (tuple, collections.OrderedDict)):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
    if isinstance(value, types.FunctionType):
        return value.__closure__ or ()
    if isinstance(value, types.CellType):
        return () if value == _EMPTY_CELL else (value.cell_contents,)
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (type, types.ModuleType, logging.Logger)):
        return ()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()


def _state_of(value: Any) -> Any:
    if isinstance(value, (int, float, numpy.number, pathlib.PurePath)):
        return repr(value)
    if isinstance(value, (str, bytes)):
        return hash(value)
    if type(value) in _CONTAINERS:
        return len(value)
    if isinstance(value, types.FunctionType):
        return value.__code__
    # An epoch that workers must see is often kept in one of these, in shared memory.
    if isinstance(value, ctypes._SimpleCData):
        return bytes(value)
    if type(value) is numpy.ndarray:
        return id(value), value.shape, value.flat[:_MAX_ITEMS].tobytes()
    if type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu and not value.is_nested:
        small = value.numel() <= _MAX_ITEMS and not value.is_quantized
        writes = 0 if value.is_inference() else value._version
        return id(value), writes, repr(value.tolist()) if small else None
    return id(value)
