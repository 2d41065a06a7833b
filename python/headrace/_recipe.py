"""The user's code that makes batches, and how a process gets ready to run it."""
from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import data

from . import _codec, _seeding


class Recipe(NamedTuple):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None

    def set_up(self, worker_id: int, workers: int, seeds: _seeding.EpochSeeds,
               ranks: tuple[int, int]) -> None:
        """Does what a new worker of torch's does. `ranks` is the trainer's world size and rank."""
        # Seeding all of torch's devices takes milliseconds, and a map-style batch brings its own seed.
        if self.worker_init_fn is not None or isinstance(self.dataset, data.IterableDataset):
            _seeding.seed_worker(seeds.base, worker_id)
        shuffle_pipe(self.dataset, seeds.shared)
        data._utils.worker._worker_info = data._utils.worker.WorkerInfo(
            id=worker_id, num_workers=workers, seed=seeds.base + worker_id, dataset=self.dataset)
        if isinstance(self.dataset, (data.IterDataPipe, data.MapDataPipe)):
            data.dataloader._sharding_worker_init_fn(self.worker_init_fn, *ranks, worker_id)
        elif self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)

    def for_sending(self) -> Recipe:
        """Gives the same with a default collation that leaves the stacking to `encode`."""
        if self.collate_fn is data.default_collate:
            return self._replace(collate_fn=_codec.stacking_collate)
        if self.collate_fn is data.default_convert:
            return self._replace(collate_fn=_codec.converting_collate)
        return self

    def fetch(self, seed: bytes, index: Any, batched: bool) -> Any:
        """Makes a batch of a map-style dataset."""
        _seeding.seed_batch(seed)
        dataset = self.dataset
        if not batched:
            return self.collate_fn(dataset[index])
        if get_items := getattr(dataset, "__getitems__", None):
            return self.collate_fn(get_items(index))
        return self.collate_fn([dataset[each] for each in index])


def shuffle_pipe(dataset: Any, shared_seed: int | None) -> None:
    if shared_seed is not None:
        data.graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(shared_seed))
