"""headrace.DataLoader."""
from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils import data

from . import _state
from ._in_process_iterator import InProcessIterator
from ._options import Options
from ._worker_iterator import WorkerIterator

if TYPE_CHECKING:
    from headrace_feed import LoaderStats

T_co = TypeVar("T_co", covariant=True)


class _DefaultPrefetch(int):
    """Marks torch's default as such, in a way that survives when a framework rebuilds the loader."""


class DataLoader(data.DataLoader[T_co]):  # type: ignore[misc]
    """Torch's DataLoader, with the same arguments, on workers that are replaced when they die.

    Each batch of a map-style dataset is made with torch, NumPy and `random` seeded from the loader's seed and
    the batch's number, so it does not depend on which worker makes it. The further arguments are:

    workers: The addresses, as "host:port", of `headrace worker` commands that work beside the local workers.
    device: Every tensor of a batch is delivered there, in order with the current stream.
    key_file: It holds the remote workers' key.
    trust_workers: Lets remote workers send any object, which lets them run code in this process.
    dataset_name: Remote workers must have been given this name. Without it, their samples are compared.
    pool_bytes: Caps the memory of the batches that are prefetched or kept.
    batch_timeout: A local worker that spends more seconds than this on a batch is replaced.
    snapshot_every_n_steps: A sampler's or a stream's own state is taken this often, and replayed in between.
    """

    _iterator: Any

    def __init__(self, dataset: data.Dataset[T_co], batch_size: int | None = 1, shuffle: bool | None = None,
                 sampler: data.Sampler[Any] | Iterable[Any] | None = None,
                 batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
                 num_workers: int = 0, collate_fn: Callable[[Any], Any] | None = None,
                 pin_memory: bool = False, drop_last: bool = False, timeout: float = 0,
                 worker_init_fn: Callable[[int], None] | None = None, multiprocessing_context: Any = None,
                 generator: torch.Generator | None = None, *, prefetch_factor: int | None = None,
                 persistent_workers: bool = False, pin_memory_device: str = "", in_order: bool = True,
                 workers: Sequence[str] | None = None, device: torch.device | str | int | None = None,
                 key_file: str | os.PathLike[str] | None = None, trust_workers: bool = False,
                 dataset_name: str | None = None, pool_bytes: int | None = None,
                 batch_timeout: float | None = None, snapshot_every_n_steps: int = 1) -> None:
        self._options = Options(workers, device, key_file, trust_workers, dataset_name, pool_bytes,
                                batch_timeout, snapshot_every_n_steps)
        self._options.check()
        # Lightning rebuilds a loader from the attributes named as its arguments. A subclass that was written
        # for torch may have its own use for such a name, so they are neither replaced nor read.
        for name, value in self._options._asdict().items():
            if not hasattr(type(self), name):
                self.__dict__.setdefault(name, value)
        if prefetch_factor is None and (num_workers > 0 or workers):
            prefetch_factor = _DefaultPrefetch(2)
        # Torch refuses two of its options without local workers.
        only_remote = num_workers == 0 and bool(workers)
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
                         pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
                         prefetch_factor=None if only_remote else prefetch_factor,
                         persistent_workers=persistent_workers and not only_remote,
                         pin_memory_device=pin_memory_device, in_order=in_order)
        if only_remote:
            self.__dict__.update(prefetch_factor=prefetch_factor, persistent_workers=persistent_workers)
        self._saved: _state.Saved | None = None
        self._progress = _state.Progress()
        self._read_stats: Callable[[], LoaderStats] | None = None

    def __iter__(self) -> Any:
        if self._saved is not None and self._saved.phase == "spent":
            # Lightning may drop this iterator unread, and the epoch's random draws are then the next one's.
            self._saved = self._saved._replace(phase="finished")
            return itertools.chain.from_iterable(map(DataLoader.__iter__, [self]))
        saved = self._saved
        iterator = self._iterator
        if self._worker_count() == 0:
            iterator = InProcessIterator(self, saved)
        elif iterator is None or saved is not None or not iterator.has_workers():
            self._iterator = iterator = None
            self.check_worker_number_rationality()
            iterator = WorkerIterator(self, saved)
            self._iterator = iterator if self.persistent_workers else None
            self._read_stats = iterator.read_stats
        else:
            iterator.reset(self)
        self._progress = iterator.progress
        self._saved = None
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no epoch under way."""
        return {**vars(self), "_iterator": None, "_progress": _state.Progress(), "_read_stats": None}

    def state_dict(self) -> dict[str, Any]:
        """Gives the position of the latest iterator. It counts the batches consumed, not those prefetched."""
        return _state.to_dict(self, self._saved or _state.capture(self, self._progress))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from there. An empty dictionary changes nothing.

        Raises ValueError for a state that is damaged, or is of another kind of loader.
        """
        if state_dict == {}:
            return
        saved = _state.load(self, state_dict)
        # Lightning never reads an epoch to its StopIteration, and takes its empty rest for the next epoch.
        by_lightning = sys._getframe(1).f_globals.get("__name__", "").endswith(".utilities.combined_loader")
        self._saved = _state.end_if_all_consumed(self, saved) if by_lightning else saved

    def stats(self) -> LoaderStats | None:
        """Says what the latest iterator's workers have done, and why the trainer waits.

        Gives None before the first iterator, and without workers. Any thread may call it.
        """
        return self._read_stats() if self._read_stats else None

    def _worker_count(self) -> int:
        return int(self.num_workers) + len(self._options.workers or ())

    def _chooses_prefetch(self) -> bool:
        return isinstance(self.prefetch_factor, _DefaultPrefetch)
