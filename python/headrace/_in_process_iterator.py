"""The iterator of a DataLoader that has no workers."""
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.utils import data

from . import _samplers, _seeding
from ._iterator import BaseIterator, draw_base_seed
from ._recipe import Recipe, shuffle_pipe
from ._seeding import EpochSeeds
from ._state import Progress, Saved

if TYPE_CHECKING:
    from ._loader import DataLoader


class InProcessIterator(BaseIterator):
    def __init__(self, loader: DataLoader[Any], saved: Saved | None) -> None:
        super().__init__(loader, saved)
        if loader.timeout != 0:
            raise AssertionError("timeout needs workers: set num_workers, or leave timeout at 0")
        self._recipe = Recipe(loader.dataset, loader.collate_fn, None)
        self._batched = loader._auto_collation
        if isinstance(loader.dataset, (data.IterDataPipe, data.MapDataPipe)):
            data.graph_settings.apply_sharding(loader.dataset, *self._ranks)
        if saved and saved.phase == "finished":
            self._new_draws(loader, saved.position).run_out()
        if saved:
            saved.restore_generators(loader)
        if saved and saved.phase == "running":
            shuffle_pipe(loader.dataset, saved.seeds.shared)
            self._draws = self._new_draws(loader, saved.position)
            self.progress = Progress("running", saved.seeds, False, saved.yielded, self._draws.state)
            return
        shared_seed = self._draw_shared_seed(loader)
        shuffle_pipe(loader.dataset, shared_seed)
        self._draws = self._new_draws(loader)
        if not self._streams and not _samplers.opens_at_first_draw(self._index_sampler):
            self._draws.open()
        seeds = EpochSeeds(draw_base_seed(loader), 0, shared_seed)
        if self._streams:
            self._draws.open()
        self.progress = Progress("running", seeds, False, 0, self._draws.state)

    def _next_batch(self) -> Any:
        try:
            number, drawn = self._draws.draw()
        except StopIteration:
            self.progress.phase = "finished"
            raise
        try:
            batch = self._make(number, drawn)
        except Exception:
            # As in torch, the next call goes on after a batch that failed.
            self._draws.consume(number)
            raise
        self._draws.consume(number)
        return batch

    def _make(self, number: int, drawn: Any) -> Any:
        if self._streams:
            return self._recipe.collate_fn(drawn)
        with _seeding.preserved():
            seed = _seeding.batch_seed(self.progress.seeds, self._ranks[1], number)
            return self._recipe.fetch(seed, drawn, self._batched)
