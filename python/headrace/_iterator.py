"""What a DataLoader's two iterators share."""
from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils import data

from . import _samplers
from ._device import Placement
from ._draws import Draws
from ._source import Source
from ._state import Progress, Saved

if TYPE_CHECKING:
    from ._loader import DataLoader


class BaseIterator:
    """It makes the same draws from the trainer's generators as torch's, and a resumed epoch makes none."""

    def __init__(self, loader: DataLoader[Any], saved: Saved | None) -> None:
        self._dataset = loader.dataset
        self._index_sampler = loader._index_sampler
        self._streams = isinstance(loader.dataset, data.IterableDataset)
        self._ranks: tuple[int, int] = data.dataloader._get_distributed_settings()
        self._placement = Placement(loader.pin_memory, loader._options.device, loader.pin_memory_device)
        self._reported_length: int | None = loader._IterableDataset_len_called
        distributed = dist.is_available() and dist.is_initialized()
        shares_seed = distributed and isinstance(loader.dataset, data.IterDataPipe)
        self._seed_group = dist.new_group(backend="gloo") if shares_seed else None
        self.progress = Progress()
        if self._streams and saved and saved.replays():
            warnings.warn(f"{type(loader.dataset).__name__} has saved no position through state_dict and "
                          "load_state_dict, so it is read again from the start of the epoch", stacklevel=4)

    def __del__(self) -> None:
        if hasattr(self, "_placement"):
            self._placement.close()

    def __iter__(self) -> BaseIterator:
        return self

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled; save the loader's state_dict()")

    def __next__(self) -> Any:
        if self.progress.phase == "finished":
            raise StopIteration
        if torch.autograd._profiler_enabled():
            with torch.profiler.record_function("enumerate(DataLoader)#headrace.__next__"):
                batch = self._placement.place(self._next_batch())
        else:
            batch = self._placement.place(self._next_batch())
        self.progress.yielded += 1
        if self._reported_length is not None and self.progress.yielded > self._reported_length:
            warnings.warn(f"Length of IterableDataset {self._dataset} was reported to be "
                          f"{self._reported_length}, but it has given {self.progress.yielded} batches. "
                          "Does every worker read all of it?", stacklevel=2)
        return batch

    def _next_batch(self) -> Any:
        raise NotImplementedError

    def _draw_shared_seed(self, loader: DataLoader[Any]) -> int | None:
        if not isinstance(loader.dataset, data.IterDataPipe):
            return None
        return int(data.dataloader._share_dist_seed(loader.generator, self._seed_group))

    def _new_draws(self, loader: DataLoader[Any], saved: dict[str, Any] | None = None) -> Draws:
        source = (Source(loader.dataset, loader.batch_size, loader.drop_last) if self._streams
                  else _samplers.source_of(self._index_sampler))
        generators = _samplers.generators_of(loader)
        return Draws(source, generators, loader._options.snapshot_every_n_steps, self._ranks[1], saved)


def draw_base_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())
