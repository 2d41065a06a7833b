"""A DataLoader's two iterators: one makes batches in the trainer, and the other has workers make them."""
from __future__ import annotations

import math
import secrets
import time
import warnings
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils import data

from . import _codec, _protocol, _samplers, _seeding
from ._device import Placement
from ._draws import Draws
from ._index_requests import IndexRequests
from ._recipe import Recipe, shuffle_pipe
from ._seeding import EpochSeeds
from ._source import Source
from ._state import Progress, Saved
from ._stream_requests import StreamRequests
from ._workers import Workers

if TYPE_CHECKING:
    from ._loader import DataLoader


class _Iterator:
    """It makes the same draws from the trainer's generators as torch's, and a resumed epoch makes none."""

    def __init__(self, loader: DataLoader[Any], saved: Saved | None) -> None:
        self._dataset = loader.dataset
        self._index_sampler = loader._index_sampler
        self._streams = isinstance(loader.dataset, data.IterableDataset)
        self._ranks: tuple[int, int] = data.dataloader._get_distributed_settings()
        self._placement = Placement(loader.pin_memory, loader.device, loader.pin_memory_device)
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

    def __iter__(self) -> _Iterator:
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
        return Draws(source, _samplers.generators_of(loader), loader.snapshot_every_n_steps, saved)


class InProcessIterator(_Iterator):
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
        seeds = EpochSeeds(_draw_base_seed(loader), 0, shared_seed)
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


class WorkerIterator(_Iterator):
    def __init__(self, loader: DataLoader[Any], saved: Saved | None) -> None:
        super().__init__(loader, saved)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._prefetch_factor = int(loader.prefetch_factor)
        self._timeout = loader.timeout
        self._persistent = loader.persistent_workers
        self._owner = secrets.randbits(63)
        self._epochs = 0
        self._requests: IndexRequests | StreamRequests
        if saved and saved.phase == "finished" and not self._streams:
            self._new_draws(loader, saved.position).run_out()
        if saved:
            saved.restore_generators(loader)
        seeds, position = self._first_epoch(loader, saved)
        # With 0, the feed chooses the prefetch.
        prefetch = 0 if self._free_reads(loader) else self._prefetch_factor * loader._worker_count()
        self._workers = Workers(loader, seeds, self._ranks, prefetch, self._placement.pins_in_place)
        self.read_stats = self._workers.read_stats
        self._decoder = _codec.Decoder(self._workers.trusted)
        # Lightning resumes with iter() and only then calls set_epoch, so the sampler must stay unread.
        resumes = saved is not None and saved.phase == "running"
        awaits_epoch = saved is not None and _samplers.has_epoch(self._index_sampler)
        waits = not self._streams and (resumes or awaits_epoch)
        try:
            self._begin(loader, seeds, position, waits)
        except BaseException:
            self._workers.close()
            raise
        if saved and resumes:
            self.progress.yielded = saved.yielded

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_decoder"):
            self._decoder.close()

    def reset(self, loader: DataLoader[Any]) -> None:
        """Begins the next epoch of persistent workers."""
        if self._streams and self.progress.phase != "finished":
            self._close_streams()
        self._reported_length = loader._IterableDataset_len_called
        seeds = self._seeds_after(loader, self.progress.seeds)
        self._begin(loader, seeds, self.progress.position() if self._streams else None, False)

    def _seeds_after(self, loader: DataLoader[Any], last: EpochSeeds) -> EpochSeeds:
        return EpochSeeds(last.base, last.age + 1, self._draw_shared_seed(loader))

    def _first_epoch(self, loader: DataLoader[Any],
                     saved: Saved | None) -> tuple[EpochSeeds, dict[str, Any] | None]:
        if saved and saved.phase == "running":
            return saved.seeds, saved.position
        if saved and saved.phase == "finished" and saved.persistent and self._persistent:
            return self._seeds_after(loader, saved.seeds), saved.position if self._streams else None
        # Torch opens the sampler twice, and draws a second shared seed that no worker uses.
        shared_seed = self._draw_shared_seed(loader)
        iter(self._index_sampler)
        base_seed = _draw_base_seed(loader)
        self._draw_shared_seed(loader)
        return EpochSeeds(base_seed, 0, shared_seed), None

    def _free_reads(self, loader: DataLoader[Any]) -> float:
        if self._streams or not loader._chooses_prefetch():
            return 0
        return math.inf if loader.workers else _samplers.free_reads(self._index_sampler)

    def _begin(self, loader: DataLoader[Any], seeds: EpochSeeds, position: dict[str, Any] | None,
               waits: bool) -> None:
        if self._streams:
            template = _protocol.StreamRequest(
                self._owner, loader._worker_count(), (seeds.base, seeds.age, seeds.shared), self._ranks,
                loader.batch_size, loader.drop_last, loader.snapshot_every_n_steps)
            self._requests = StreamRequests(template, self._prefetch_factor, position)
        else:
            draws = self._new_draws(loader, position)
            if not waits and not _samplers.opens_at_first_draw(self._index_sampler):
                draws.open()
            depth = self._prefetch_factor * loader._worker_count()
            self._requests = IndexRequests(draws, seeds, self._ranks[1], loader._auto_collation, depth,
                                           self._free_reads(loader))
        self.progress = Progress("running", seeds, self._persistent, 0, self._requests.state)
        self._workers.feed.open_epoch(self._epochs)
        self._epochs += 1
        if not waits:
            self._requests.send(self._workers.feed)

    def _next_batch(self) -> Any:
        requests, feed = self._requests, self._workers.feed
        if not requests.outstanding:
            requests.send(feed)
        while requests.outstanding:
            index, incoming = self._take()
            try:
                kind, value, report = self._decoder.decode(incoming)
            except Exception:
                requests.accept(feed, index, _protocol.UNKNOWN_REPORT)
                raise
            is_late = isinstance(requests, StreamRequests) and requests.is_drained(index)
            requests.accept(feed, index, report)
            if kind == _protocol.BATCH and not is_late:
                return value
            if kind == _protocol.ERROR and not is_late:
                _protocol.raise_error(*value)
        self._finish()
        raise StopIteration

    def _take(self) -> tuple[int, Any]:
        deadline = time.monotonic() + (self._timeout or math.inf)
        while (taken := self._workers.poll(max(0, deadline - time.monotonic()))) is None:
            if time.monotonic() >= deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            # The prefetch may have deepened meanwhile.
            self._requests.send(self._workers.feed)
        return taken

    def _finish(self) -> None:
        if self._persistent and self._streams:
            self._close_streams()
        self.progress.phase = "finished"
        if not self._persistent:
            self._workers.close()
            self._decoder.close()

    def _close_streams(self) -> None:
        """Lets the workers make what was requested, as torch does, and learns how their epoch ends."""
        assert isinstance(self._requests, StreamRequests)
        closes = self._requests.send_closes(self._workers.feed)
        random_states = {}
        while closes:
            index, incoming = self._take()
            self._requests.outstanding.pop(index, None)
            if (place := closes.pop(index, None)) is not None:
                kind, value, _ = self._decoder.decode(incoming)
                if kind == _protocol.END:
                    random_states[place] = value
        self.progress.position = self._requests.next_epoch(random_states).copy


def _draw_base_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())
