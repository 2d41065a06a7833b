"""Makes batches in a process of `headrace worker`, which serves any number of trainers."""
from __future__ import annotations

import collections
import copy
import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from torch.utils import data

from . import _attributes, _native, _protocol, _seeding
from ._protocol import StreamReport, StreamRequest
from ._recipe import Recipe
from ._seeding import EpochSeeds
from ._serving import Maker
from ._stream_reader import StreamReader

# Nothing says when a trainer has left a stream for good, and any request can rebuild its stream. So the
# latest few are kept, and more only while they are in use.
_STREAMS_ALWAYS_KEPT = 4
_MAX_STREAMS = 64
_IDLE_S = 120


class RemoteMaker(Maker):
    def __init__(self, recipe: Recipe, load: Callable[[], Recipe], on_batch: Callable[[], None], where: str,
                 trusted: bool) -> None:
        """`load` makes the recipe anew. `on_batch` is called for a stream's batches, even replayed ones."""
        super().__init__(recipe, where, trusted)
        self._original = recipe
        self._load = load
        self._on_batch = on_batch
        #: The key is an owner and a place. The last has been read last, and has the process's generators.
        self._streams: collections.OrderedDict[tuple[int, int], _PlaceReader] = collections.OrderedDict()
        self._active: _PlaceReader | None = None

    def __call__(self, arguments: bytes, out: _native.Outgoing) -> None:
        if not arguments:
            raise RuntimeError(f"this is a `headrace worker` ({_protocol.VERSION}), which serves only "
                               "headrace.DataLoader; a Loader of the feed needs a Worker of the feed")
        super().__call__(arguments, out)

    def read_request(self, arguments: bytes) -> Any:
        try:
            return super().read_request(arguments)
        except pickle.UnpicklingError as error:
            advice = str(error).replace("Pass trust_workers=True", "Give `headrace worker` --trust-trainers")
            raise pickle.UnpicklingError(advice) from None

    def recipe_for(self, batched: bool) -> Recipe:
        return _for_batching(self._original, batched)

    def reader_for(self, request: StreamRequest) -> StreamReader:
        key = (request.owner, request.place)
        reader = self._streams.get(key)
        # A dataset that has been read may hold more than a rewind undoes, such as a count of its passes.
        if reader is not None and reader.has_passed(request):
            del self._streams[key]
            reader = None
        if reader is not None and reader is self._active:
            return reader
        if self._active is not None:
            self._active.suspend()
            self._active = None
        if reader is None:
            self._forget_streams()
            reader = self._streams[key] = self._open(request)
        else:
            reader.resume()
        self._streams.move_to_end(key)
        self._active = reader
        return reader

    def _open(self, request: StreamRequest) -> _PlaceReader:
        recipe = _for_batching(self._copy_recipe(), request.batch_size is not None)
        recipe.set_up(request.place, request.places, EpochSeeds(*request.seeds), request.ranks)

        def collate(samples: Any) -> Any:
            self._on_batch()
            return recipe.collate_fn(samples)

        return _PlaceReader(recipe._replace(collate_fn=collate), self._where)

    def _copy_recipe(self) -> Recipe:
        try:
            return _copy_apart(self._original)
        except Exception as error:
            # A dataset that holds a lock or an open file cannot be copied.
            recipe = self._load()
            if recipe.dataset is self._original.dataset:
                raise TypeError("each place of a stream needs its own dataset, and this one cannot be "
                                "copied; have the factory make a new one on each call") from error
            return recipe

    def _forget_streams(self) -> None:
        """Makes room for one more."""
        now = time.monotonic()
        for key in list(self._streams)[:-_STREAMS_ALWAYS_KEPT]:
            if now > self._streams[key].wanted_until or len(self._streams) >= _MAX_STREAMS:
                del self._streams[key]


class _PlaceReader(StreamReader):
    """Stands for the process that a local worker has to itself, by keeping that process's global state."""

    def __init__(self, recipe: Recipe, where: str) -> None:
        super().__init__(recipe, where)
        self.wanted_until = -math.inf
        self._worker_info = data.get_worker_info()
        self._suspended_random = self._first_random

    def read(self, request: StreamRequest) -> tuple[int, Any, tuple[Any, ...]]:
        reply = super().read(request)
        self.wanted_until = -math.inf if StreamReport(*reply[2]).drained else time.monotonic() + _IDLE_S
        return reply

    def has_passed(self, request: StreamRequest) -> bool:
        """Says whether it has made that batch already, as when the trainer lost it with their connection."""
        return request.seeds[1] == self._age and request.position < self._position

    def suspend(self) -> None:
        self._suspended_random = _seeding.capture()

    def resume(self) -> None:
        _seeding.restore(self._suspended_random)
        data._utils.worker._worker_info = self._worker_info


def _copy_apart(recipe: Recipe) -> Recipe:
    """Functions are not copied, so one that holds a stream would shard the original, which nobody reads."""
    originals: dict[int, Any] = {}
    copied = copy.deepcopy(recipe, originals)
    for function, held in _attributes.held_by_functions(copied):
        if id(held) in originals and isinstance(held, data.IterableDataset):
            raise TypeError(f"{function.__qualname__} holds the {type(held).__name__} itself, and would not "
                            "see a copy; get_worker_info().dataset gives the one that is read")
    return copied


def _for_batching(recipe: Recipe, batched: bool) -> Recipe:
    """Whether the default collation stacks samples depends on the trainer's batch_size."""
    if recipe.collate_fn in (data.default_collate, data.default_convert):
        recipe = recipe._replace(collate_fn=data.default_collate if batched else data.default_convert)
    return recipe.for_sending()
