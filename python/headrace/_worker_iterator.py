"""The iterator of a DataLoader that has workers."""
from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from . import _codec, _protocol, _samplers
from ._draws import has_snapshot
from ._index_requests import IndexRequests
from ._iterator import BaseIterator, draw_base_seed
from ._seeding import EpochSeeds
from ._state import Progress, Saved
from ._stream_requests import StreamRequests
from ._workers import LostBatch, Workers, consumes_request

if TYPE_CHECKING:
    from ._loader import DataLoader


class WorkerIterator(BaseIterator):
    def __init__(self, loader: DataLoader[Any], saved: Saved | None) -> None:
        super().__init__(loader, saved)
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._prefetch_factor = int(loader.prefetch_factor)
        self._timeout = loader.timeout
        self._persistent = loader.persistent_workers
        self._owner = int.from_bytes(os.urandom(7), "little")
        self._trainer_pid = os.getpid()
        self._epochs = 0
        self._requests: IndexRequests | StreamRequests
        #: They are unsettled from taking a reply, or drawing an index, until `_requests` accounts for it.
        #: Ctrl-C in between leaves them so, since neither can be had again.
        self._accounts: Literal["settled", "unsettled"] = "settled"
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
        waits = saved is not None and self._waits_for_first_next(position)
        try:
            self._begin(loader, seeds, position, waits)
        except BaseException:
            self._workers.close()
            raise
        if saved and saved.phase == "running":
            self.progress.yielded = saved.yielded

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_decoder"):
            self._decoder.close()

    def has_workers(self) -> bool:
        """A process that inherits this iterator through fork cannot use them."""
        return self._trainer_pid == os.getpid() and self._workers.close.still_active()

    def reset(self, loader: DataLoader[Any]) -> None:
        """Begins the next epoch of persistent workers."""
        if self._streams and self.progress.phase != "finished":
            self._close_streams()
        self._reported_length = loader._IterableDataset_len_called
        seeds = self._seeds_after(loader, self.progress.seeds)
        self._begin(loader, seeds, self.progress.position() if self._streams else None, False)

    def _shutdown_workers(self) -> None:
        """Torch's iterator has this. Though it is private, many scripts call it to end persistent workers."""
        self._workers.close()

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
        base_seed = draw_base_seed(loader)
        self._draw_shared_seed(loader)
        return EpochSeeds(base_seed, 0, shared_seed), None

    def _waits_for_first_next(self, position: dict[str, Any] | None) -> bool:
        """Says whether a resumed epoch leaves its sampler unread until then."""
        if self._streams:
            return False
        # Lightning resumes with iter() and only then calls set_epoch.
        if _samplers.has_epoch(self._index_sampler):
            return True
        # A sampler's own state is restored now, since this iterator may be dropped unread.
        return position is not None and not has_snapshot(position)

    def _free_reads(self, loader: DataLoader[Any]) -> float:
        if self._streams or not loader._chooses_prefetch():
            return 0
        return math.inf if loader._options.workers else _samplers.free_reads(self._index_sampler)

    def _begin(self, loader: DataLoader[Any], seeds: EpochSeeds, position: dict[str, Any] | None,
               waits: bool) -> None:
        if self._streams:
            template = _protocol.StreamRequest(
                self._owner, loader._worker_count(), (seeds.base, seeds.age, seeds.shared), self._ranks,
                loader.batch_size, loader.drop_last, loader._options.snapshot_every_n_steps)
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
        self._accounts = "settled"
        self._epochs += 1
        if not waits:
            self._requests.send(self._workers.feed)

    def _next_batch(self) -> Any:
        requests = self._requests
        if self._accounts == "unsettled":
            raise RuntimeError("this DataLoader iterator was interrupted as it took a batch. To go on from "
                               "there, call loader.load_state_dict(loader.state_dict()) and iterate again")
        if not requests.outstanding:
            self._send()
        while requests.outstanding:
            try:
                index, incoming = self._take()
            except LostBatch as lost:
                text, index = lost.args
                is_late = requests.has_ended(index)
                self._accept(index, _protocol.NO_REPORT)
                if is_late:
                    continue
                raise RuntimeError(text) from None
            try:
                kind, value, report = self._decoder.decode(incoming)
            except Exception:
                self._accept(index, _protocol.UNKNOWN_REPORT)
                raise
            is_late = requests.has_ended(index)
            self._accept(index, report)
            if kind == _protocol.BATCH and not is_late:
                return value
            if kind == _protocol.ERROR and not is_late:
                _protocol.raise_error(*value)
        self._finish()
        raise StopIteration

    def _send(self) -> None:
        self._update_requests(self._requests.send)

    def _accept(self, index: int, report: tuple[Any, ...]) -> None:
        self._update_requests(self._requests.accept, index, report)

    def _update_requests(self, update: Callable[..., None], *arguments: Any) -> None:
        self._accounts = "unsettled"
        try:
            update(self._workers.feed, *arguments)
        except Exception:
            # As in torch, the next call goes on after a sampler's error.
            self._accounts = "settled"
            raise
        self._accounts = "settled"

    def _take(self) -> tuple[int, Any]:
        """Gives a request's index and its batch, for which the caller must account."""
        deadline = time.monotonic() + (self._timeout or math.inf)
        while True:
            if self._workers.wait(max(0, deadline - time.monotonic())):
                self._accounts = "unsettled"
                try:
                    return self._workers.feed.take()
                except RuntimeError as error:
                    if not consumes_request(error):
                        self._accounts = "settled"
                    self._workers.raise_or_pause(error)
            if time.monotonic() >= deadline:
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
            # The prefetch may have deepened meanwhile.
            self._send()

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
        ends = {}
        while closes:
            try:
                index, incoming = self._take()
            except LostBatch as lost:
                closes.pop(lost.args[1], None)
                self._accounts = "settled"
                continue
            self._requests.outstanding.pop(index, None)
            self._accounts = "settled"
            if (place := closes.pop(index, None)) is not None:
                kind, value, report = self._decoder.decode(incoming)
                if kind == _protocol.END:
                    ends[place] = (value, _protocol.StreamReport(*report))
        self.progress.position = self._requests.next_epoch(ends).copy
