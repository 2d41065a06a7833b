"""The dictionary that state_dict gives."""
from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from torch.utils import data

from . import _samplers, _seeding
from ._draws import has_snapshot
from ._seeding import EpochSeeds

if TYPE_CHECKING:
    from ._loader import DataLoader

FORMAT = "headrace-dataloader/1"

#: A "spent" epoch has given all its batches, and counts as finished from the next iterator's first batch.
Phase = Literal["unstarted", "running", "spent", "finished"]

_DRAWS_FIELDS = ("next", "ahead", "checkpoint", "at_open", "at_first_draw", "first_digest", "drawn",
                 "digest", "rank")
_PLACE_FIELDS = ("consumed", "drained", "checkpoint", "origin", "witness")


@dataclasses.dataclass
class Progress:
    """Says where an epoch stands. An iterator keeps it up to date, and its loader reads it."""

    phase: Phase = "unstarted"
    seeds: EpochSeeds = EpochSeeds(0, 0, None)
    #: The workers outlast the epoch, so the next one draws no seed.
    persistent: bool = False
    yielded: int = 0
    #: This gives the state of the epoch's Draws or StreamRequests.
    position: Callable[[], dict[str, Any]] = dict


class Saved(NamedTuple):
    """Holds a state that has been checked against its loader."""

    phase: Phase
    seeds: EpochSeeds
    persistent: bool
    yielded: int
    position: dict[str, Any]
    generators: list[str]
    #: The process that saved it had this rank in torch.distributed.
    rank: int

    def replays(self) -> bool:
        """Says whether a stream has given batches in this epoch, and has no state to go on from."""
        if self.phase != "running":
            return False
        if "places" in self.position:
            return any(place["consumed"] and not place["drained"] and not place["checkpoint"]
                       for place in self.position["places"])
        return bool(self.position["next"]) and not has_snapshot(self.position)

    def restore_generators(self, loader: DataLoader[Any]) -> None:
        for generator, state in zip(_samplers.generators_of(loader), self.generators):
            _seeding.restore_generator(generator, state)


def capture(loader: DataLoader[Any], progress: Progress) -> Saved:
    return Saved(progress.phase, progress.seeds, progress.persistent, progress.yielded, progress.position(),
                 list(map(_seeding.generator_state, _samplers.generators_of(loader))), _own_rank())


def to_dict(loader: DataLoader[Any], saved: Saved) -> dict[str, Any]:
    return {**saved._asdict(), "format": FORMAT, "layout": _layout_of(loader), "seeds": tuple(saved.seeds)}


def load(loader: DataLoader[Any], state: Mapping[str, Any]) -> Saved:
    """Ignores keys that it does not know, such as those that Accelerate adds."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dictionary from state_dict, not a {type(state).__name__}")
    if "format" not in state:
        raise ValueError("the state is not from a headrace.DataLoader's state_dict: it has no 'format'")
    if state["format"] != FORMAT:
        raise ValueError(f"the state has the format {state['format']!r}, and this release reads {FORMAT!r}")
    try:
        saved = Saved(state["phase"], EpochSeeds(*state["seeds"]), bool(state["persistent"]),
                      int(state["yielded"]), dict(state["position"]), list(state["generators"]),
                      int(state["rank"]))
        differences = [f"{name} was {state['layout'][name]!r} and is now {value!r}"
                       for name, value in _layout_of(loader).items() if state["layout"][name] != value]
        if saved.phase not in get_args(Phase):
            raise KeyError(saved.phase)
        if saved.phase != "unstarted":
            _check_position(saved.position)
    except (KeyError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    streams = isinstance(loader.dataset, data.IterableDataset)
    if streams and saved.phase == "running" and saved.rank != _own_rank():
        warnings.warn(f"Rank {_own_rank()} resumes its stream from the state of rank {saved.rank}, so "
                      "samples may be repeated or missed. Give each rank its own state.", RuntimeWarning,
                      stacklevel=3)
    if not differences or saved.phase == "unstarted":
        return saved
    if saved.phase == "running":
        raise ValueError("the state was saved in mid-epoch by another loader: " + "; ".join(differences))
    # Between epochs anything may change, and the next one then starts afresh.
    return saved._replace(phase="unstarted")


def end_if_all_consumed(loader: DataLoader[Any], saved: Saved) -> Saved:
    try:
        if saved.phase != "running" or saved.yielded < len(loader):
            return saved
    except (TypeError, NotImplementedError):
        return saved
    # Persistent streams were not asked how their epoch ends, so theirs cannot go on from it.
    return saved._replace(phase="spent", persistent=saved.persistent and "places" not in saved.position)


def _own_rank() -> int:
    return int(data.dataloader._get_distributed_settings()[1])


def _check_position(position: dict[str, Any]) -> None:
    """Raises KeyError for a field that is missing, now and not at the next iter()."""
    if "places" not in position:
        operator.itemgetter(*_DRAWS_FIELDS)(position)
        return
    for place in operator.itemgetter("places", "turn")(position)[0]:
        operator.itemgetter(*_PLACE_FIELDS)(place)


def _layout_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Lists what gives a position in an epoch its meaning."""
    streams = isinstance(loader.dataset, data.IterableDataset)
    sized = not streams and hasattr(loader.dataset, "__len__")
    return {"the dataset's kind": "iterable" if streams else "map-style",
            "the dataset's length": len(loader.dataset) if sized else None,
            "batch_size": loader.batch_size,
            "the sampler's num_replicas": _samplers.replicas_of(loader._index_sampler),
            "the number of workers": loader._worker_count() if streams else None}
