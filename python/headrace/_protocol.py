"""What a trainer and a worker put in the feed's requests and batches.

All of it is plain tuples, which need no trust to unpickle. A request starts with its kind, and a reply is
its kind, a value, and for a stream a StreamReport.
"""
from __future__ import annotations

import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from torch._utils import ExceptionWrapper

#: It starts the name of every worker's dataset, so that a worker of another version is refused.
VERSION = "headrace-dataloader/1"

# These are the kinds of request. The first two go on with a batch's seed and its index or indices.
SAMPLE, SAMPLES, STREAM = range(3)

# These are the kinds of reply.
BATCH, ERROR, END = range(3)

#: This is a position in a stream, and the state from which a worker can go on there.
Checkpoint = tuple[int, dict[str, Any]]


class StreamRequest(NamedTuple):
    """Asks for one batch of a stream, and has all that a worker needs to find it, even a new one."""

    #: This tells one trainer's set of workers from any other.
    owner: int
    places: int
    #: These are the fields of EpochSeeds.
    seeds: tuple[int, int, int | None]
    #: These are the trainer's world size and rank, by which a DataPipe is sharded.
    ranks: tuple[int, int]
    batch_size: int | None
    drop_last: bool
    snapshot_every: int
    place: int = 0
    position: int = 0
    #: It asks for no batch, but for the generators' states with which the place's epoch ends there.
    closes: bool = False
    #: This is the latest from before the witness, so that a worker can check what it has restored.
    checkpoint: Checkpoint | None = None
    #: The epoch was resumed from this, if from any.
    base: Checkpoint | None = None
    #: A persistent worker's epoch goes on from its last one. This has that one's final "random" states, its
    #: last "checkpoint", and the "position" at which it was closed.
    origin: dict[str, Any] | None = None
    #: This is the position and the digest of the last batch that the trainer has had.
    witness: tuple[int, int] | None = None
    #: This is the same for the first batch that it had in this epoch, or since it resumed.
    first_witness: tuple[int, int] | None = None


class StreamReport(NamedTuple):
    #: It is None if the trainer could not read the batch.
    digest: int | None
    #: It is for the position after this batch. In the reply to a close, it is for the epoch's start.
    checkpoint: Checkpoint | None
    #: No batch follows this one.
    drained: bool
    #: A replay gave another batch than the witness.
    diverged: bool


#: This stands in for the report of a batch that the trainer could not read.
UNKNOWN_REPORT = tuple(StreamReport(None, None, False, False))
#: A map-style batch has no report. Nor has the error of a stream that has failed outside its own batches.
NO_REPORT = ()


def describe_error(error: BaseException, where: str) -> tuple[list[tuple[str, str]], str, str]:
    classes = [(each.__module__, each.__qualname__) for each in type(error).__mro__]
    return classes, "".join(traceback.format_exception(error)), where


def raise_error(classes: list[tuple[str, str]], text: str, where: str) -> NoReturn:
    """Raises it as torch would. A class that this process has not imported gives way to its nearest base."""
    # A remote worker imports the trainer's script under its own name.
    found = (_find(module, name) or _find("__main__", name) for module, name in classes)
    kinds = (each for each in found if isinstance(each, type) and issubclass(each, Exception))
    wrapper = ExceptionWrapper((next(kinds, RuntimeError), None, None), where)
    wrapper.exc_msg = text
    wrapper.reraise()
    raise AssertionError("reraise has returned")


def _find(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
