"""Turns a trainer's requests into batches, in a worker's process."""
from __future__ import annotations

from typing import Any

import torch

from . import _codec, _native, _protocol
from ._protocol import StreamReport, StreamRequest
from ._recipe import Recipe
from ._seeding import EpochSeeds
from ._stream_reader import StreamReader


def prepare_process() -> None:
    torch.set_num_threads(1)
    _codec.avoid_shared_memory()


class Maker:
    """This is the callback of a RequestWorker. What the user's code raises goes to the trainer as a batch."""

    def __init__(self, recipe: Recipe, where: str, trusted: bool) -> None:
        """`where` completes "Caught ValueError ...". Only `trusted` requests may hold arbitrary objects."""
        self._recipe = recipe.for_sending()
        self._where = where
        self._trusted = trusted
        self._set_up_error: tuple[Any, ...] | None = None
        self._reader: StreamReader | None = None

    def set_up(self, worker_id: int, workers: int, seeds: EpochSeeds, ranks: tuple[int, int]) -> None:
        """If this fails, every request is answered with the error."""
        try:
            self._recipe.set_up(worker_id, workers, seeds, ranks)
        except Exception as error:
            self._set_up_error = _protocol.describe_error(error, self._where)

    def __call__(self, arguments: bytes, out: _native.Outgoing) -> None:
        report: tuple[Any, ...] = _protocol.NO_REPORT
        if self._set_up_error is not None:
            _codec.encode((_protocol.ERROR, self._set_up_error, report), out)
            return
        try:
            request = self.read_request(arguments)
            if request[0] == _protocol.STREAM:
                stream_request = StreamRequest(*request[1:])
                reply = self.reader_for(stream_request).read(stream_request)
                # If the reply cannot be pickled, its checkpoint may be why.
                report = tuple(StreamReport(*reply[2])._replace(checkpoint=None))
            else:
                kind, seed, index = request
                batched = kind == _protocol.SAMPLES
                reply = (_protocol.BATCH, self.recipe_for(batched).fetch(seed, index, batched), report)
            _codec.encode(reply, out)
        except Exception as error:
            _codec.encode((_protocol.ERROR, _protocol.describe_error(error, self._where), report), out)

    def read_request(self, arguments: bytes) -> Any:
        return _codec.loads(arguments, self._trusted)

    def recipe_for(self, batched: bool) -> Recipe:
        """A trainer's own worker has the collation that suits its requests."""
        return self._recipe

    def reader_for(self, request: StreamRequest) -> StreamReader:
        """A trainer's own worker has one place."""
        if self._reader is None:
            self._reader = StreamReader(self._recipe, self._where)
        return self._reader
