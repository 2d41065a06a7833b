"""What a DataLoader can know about its sampler."""
from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from ._source import Source

# These draw all their random numbers with their first index, or from a generator of their own.
_DRAW_AT_ONCE = (range, tuple, data.SequentialSampler, data.DistributedSampler, data.SubsetRandomSampler,
                 data.WeightedRandomSampler)


def source_of(index_sampler: Any) -> Source:
    """Looks inside torch's BatchSampler, which would hide the state of its sampler's iterator."""
    if type(index_sampler) is data.BatchSampler:
        return Source(index_sampler.sampler, index_sampler.batch_size, index_sampler.drop_last)
    return Source(index_sampler)


def opens_at_first_draw(index_sampler: Any) -> bool:
    return type(index_sampler) is data.BatchSampler


def free_reads(index_sampler: Any) -> float:
    """Counts the first batches, which may be drawn sooner than torch would, with no effect but on speed."""
    sampler = index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler
    if type(sampler) in _DRAW_AT_ONCE:
        return math.inf
    if type(sampler) is not data.RandomSampler:
        return 0
    if sampler.generator is None:
        return math.inf
    if sampler.replacement or sampler.num_samples > len(sampler.data_source):
        return 0
    # It draws a further permutation from the user's generator when it runs out.
    return len(index_sampler) - 1


def generators_of(loader: data.DataLoader[Any]) -> list[torch.Generator]:
    """Lists the user's own generators that decide the loader's seeds and order."""
    found = (getattr(part, "generator", None) for part in (loader, *_layers(loader._index_sampler)))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def has_epoch(index_sampler: Any) -> bool:
    return any(hasattr(layer, "set_epoch") for layer in _layers(index_sampler))


def replicas_of(index_sampler: Any) -> int | None:
    """Gives the number of ranks among which a DistributedSampler, or the like, shares an epoch."""
    found = (getattr(layer, "num_replicas", None) for layer in _layers(index_sampler))
    return next((each for each in found if isinstance(each, int)), None)


def _layers(sampler: Any) -> Iterator[Any]:
    """Gives a sampler and those that it wraps."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
