"""Fetches a few samples of a dataset, to compare it with one on another host.

That happens in two short-lived processes which are set up as workers. So the caller's dataset opens no
handles, its generators stay as they are, and the parts of a sample that depend on the process show.
"""
from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch.utils import data

from . import _outline, _seeding, _serving
from ._child import UninterruptibleChild
from ._outline import Leaf, Outline, outline_of
from ._recipe import Recipe

_SAMPLES = 8
# The batch that shows what collate_fn does has this many samples.
_BATCH_SIZE = 2
_TIMEOUT_S = 120
_SEEDS = _seeding.EpochSeeds(0, 0, None)
_RAISES = "raises:"


class ProbeError(RuntimeError):
    def __init__(self, fault: str) -> None:
        super().__init__("the process that reads a few samples, to compare the trainer's dataset with the "
                         f"remote workers', {fault}. To compare none, give the DataLoader a dataset_name, "
                         "and `headrace worker` the same --dataset-name")


class _Pass(NamedTuple):
    samples: list[Outline]
    #: It is empty for the default collation.
    batch: list[Outline]


def has_default_collation(recipe: Recipe) -> bool:
    return recipe.collate_fn in (data.default_collate, data.default_convert)


def probe(recipe: Recipe, batched: bool, context: Any) -> tuple[str, str]:
    """Gives a digest of the samples and one of a batch, or for either the error that it raises."""
    with contextlib.ExitStack() as cleanup:
        started = []
        for backwards in (False, True):
            results, results_end = context.Pipe(duplex=False)
            cleanup.enter_context(results)
            with results_end:
                child = UninterruptibleChild(context, _main, recipe, batched, backwards, results_end)
            cleanup.callback(child.kill)
            started.append((child, results))
        passes = [each for child, results in started for each in _receive(child, results)]
    return _summary([each.samples for each in passes]), _summary([each.batch for each in passes])


def _receive(child: UninterruptibleChild, results: Connection) -> list[_Pass]:
    if not results.poll(_TIMEOUT_S):
        raise ProbeError(f"has not finished in {_TIMEOUT_S} s")
    try:
        return list(results.recv())
    except EOFError:
        child.process.join(1)
        raise ProbeError(child.describe_exit() or "has ended") from None


def _summary(passes: list[list[Outline]]) -> str:
    roots = {outline[()].exact for outlines in passes for outline in outlines}
    if len(roots) == 1 and (root := roots.pop()).startswith(_RAISES):
        return root
    return _outline.digest(passes)


def _main(recipe: Recipe, batched: bool, backwards: bool, results: Connection) -> None:
    _serving.prepare_process()
    streams = isinstance(recipe.dataset, data.IterableDataset)
    try:
        shared_seed = 0 if isinstance(recipe.dataset, data.IterDataPipe) else None
        recipe.set_up(0, 1, _SEEDS._replace(shared=shared_seed), (1, 0))
        passes = [_read_stream(recipe, batched) if streams else _fetch_samples(recipe, batched, backwards)
                  for _ in range(2)]
    except Exception as error:
        passes = [_Pass([_outline_of_error(error)], [])]
    results.send(passes)


def _fetch_samples(recipe: Recipe, batched: bool, backwards: bool) -> _Pass:
    """Another order gives other numbers from a generator that the dataset has of its own."""
    keys = _choose_keys(recipe.dataset)
    uncollated = recipe._replace(collate_fn=lambda samples: samples)
    samples = {number: _attempt(functools.partial(uncollated.fetch, _seed(number), [keys[number]], True))
               for number in sorted(range(len(keys)), reverse=backwards)}
    outlines = [samples[number] for number in range(len(keys))]
    if has_default_collation(recipe):
        return _Pass(outlines, [])
    return _Pass(outlines, [_attempt(lambda: recipe.fetch(_seed(0), _first(keys, batched), batched))])


def _read_stream(recipe: Recipe, batched: bool) -> _Pass:
    _seeding.seed_batch(_seed(0))
    samples = list(itertools.islice(recipe.dataset, _SAMPLES))
    outlines = [outline_of(sample) for sample in samples]
    if has_default_collation(recipe):
        return _Pass(outlines, [])
    return _Pass(outlines, [_attempt(lambda: recipe.collate_fn(_first(samples, batched)))])


def _choose_keys(dataset: Any) -> list[Any]:
    """They are spread from the first to the last."""
    if not hasattr(type(dataset), "__len__"):
        return list(range(_SAMPLES))
    keys = sorted(dataset, key=str) if isinstance(dataset, Mapping) else range(len(dataset))
    positions = {(len(keys) - 1) * step // (_SAMPLES - 1) for step in range(_SAMPLES)}
    return [keys[position] for position in sorted(positions)] if keys else []


def _first(items: list[Any], batched: bool) -> Any:
    return items[:_BATCH_SIZE] if batched else items[0]


def _seed(number: int) -> bytes:
    return _seeding.batch_seed(_SEEDS, 0, number)


def _attempt(fetch: Callable[[], Any]) -> Outline:
    try:
        return outline_of(fetch())
    except Exception as error:
        return _outline_of_error(error)


def _outline_of_error(error: Exception) -> Outline:
    return {(): Leaf(_RAISES + type(error).__name__)}
