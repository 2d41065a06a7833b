"""One iterator's workers: the feed's loader that reaches them, and the processes of the local ones."""
from __future__ import annotations

import collections
import logging
import os
import time
from multiprocessing import util
from typing import TYPE_CHECKING, Any

import torch

from . import _native, _protocol
from ._processes import Launch, WorkerProcess
from ._recipe import Recipe
from ._seeding import EpochSeeds

# What only stats, errors and remote workers need is imported when it is used, since it would add a third to
# the time to the first batch.
if TYPE_CHECKING:
    from headrace_feed import LoaderStats

    from ._loader import DataLoader
    from ._remote_watch import RemoteWatch

_log = logging.getLogger("headrace")

# Signal handlers run, and workers are checked, this often.
_POLL_S = 0.05
# A worker that is asked to stop has this long to finish its batch, as in torch.
_STOP_GRACE_S = 5
# A worker that listens has this long to answer.
_CONNECT_S = 15
# A starting worker is frozen once this many checks in a row find it stopped. Checks are counted, not seconds,
# since the trainer may have been stopped with it.
_FROZEN_CHECKS = 100
# A place whose workers die this often in a row before they listen is given up.
_MAX_FAILED_STARTS = 3


class LostBatch(Exception):
    """The feed has given a request up, since it ends its workers. It has a text, and the request's index."""


def consumes_request(error: RuntimeError) -> bool:
    """Says whether the feed's error stands for a reply, which it will not give again."""
    from headrace_feed import BatchError

    return isinstance(error, BatchError)


class Workers:
    """Replaces local workers that die, freeze or hang, while the feed asks again for their batches.

    It starts and checks processes only on the thread that reads the iterator. They end when it is closed or
    collected, or when the trainer exits.
    """

    def __init__(self, loader: DataLoader[Any], seeds: EpochSeeds, ranks: tuple[int, int], prefetch: int,
                 pinned: bool) -> None:
        remote = loader._options.remote_addresses()
        self._launch = _launch_for(loader, seeds, ranks)
        self._context = loader.multiprocessing_context or torch.multiprocessing
        self._batch_timeout = loader._options.batch_timeout
        self._streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._parts = _Parts()
        if remote:
            from ._remote_watch import RemoteWatch

            self._parts.remote_watch = RemoteWatch()
        #: It gives the last stats once the workers have gone, and does not keep them alive.
        self.read_stats = self._parts.read_stats
        self.close = util.Finalize(self, self._parts.close, exitpriority=0)
        self._failed_starts: collections.Counter[int] = collections.Counter()
        self._exits: collections.deque[str] = collections.deque(maxlen=3)
        #: The feed must see a worker's loss for itself, to blame the batch, before its address is removed.
        self._dead_addresses: set[str] = set()
        self._next_check = time.monotonic() + _POLL_S
        try:
            # They are forked first, so that they inherit neither the feed's thread nor its descriptors.
            for place in range(loader.num_workers):
                self._parts.processes.append(WorkerProcess(self._context, self._launch, place))
            self.feed = self._parts.feed = _native.RequestLoader(
                dataset=self._launch.dataset_name, secret=self._launch.secret, key_file=self._launch.key_file,
                local=not remote, prefetch=prefetch, in_order=loader.in_order, pinned=pinned,
                pool_bytes=loader._options.pool_bytes or 0)
            for process in self._parts.processes:
                process.announce(self.feed.add_worker)
            for place, address in enumerate(remote, loader.num_workers):
                self.feed.add_worker(address, place if self._streams else None)
        except BaseException:
            self.close()
            raise

    @property
    def trusted(self) -> bool:
        return self._launch.trusted

    def wait(self, seconds: float) -> bool:
        """Says, after at most that long, whether the feed has a reply or an error to take."""
        if time.monotonic() >= self._next_check:
            self._check()
        return self.feed.wait(min(seconds, _POLL_S))

    def raise_or_pause(self, error: RuntimeError) -> None:
        """Raises the feed's error in the user's terms, unless it only means that a local worker is starting.

        As in torch, that may take any time. A local worker is never refused.
        """
        from headrace_feed import BatchError, NoWorkerError

        from ._identity import explain_refusals
        from ._remote_watch import says_all_are_refused

        if isinstance(error, BatchError):
            self._check()
            causes = "; ".join([str(error), *self._exits])
            raise LostBatch(f"DataLoader workers exited unexpectedly or hung: {causes}", error.id.index)
        processes = self._parts.processes
        if isinstance(error, NoWorkerError):
            starting = any(process.address is None for process in processes)
        else:
            starting = bool(processes) and says_all_are_refused(error)
        if not starting:
            raise type(error)(explain_refusals(str(error))) from None
        time.sleep(_POLL_S)

    def _check(self) -> None:
        now = time.monotonic()
        self._next_check = now + _POLL_S
        known = {worker["address"]: worker for worker in self.feed.stats()["workers"]}
        if self._streams and self._parts.remote_watch is not None:
            self._parts.remote_watch.raise_any_refusal(known.values())
        self._parts.report_remote_faults(list(known.values()))
        for process in list(self._parts.processes):
            if fault := process.describe_exit() or self._find_fault(process, known.get(process.address), now):
                self._replace(process, fault)
        self._dead_addresses -= {process.address for process in self._parts.processes}
        for address in [each for each in self._dead_addresses if known.get(each, {}).get("state") != "ready"]:
            self._dead_addresses.remove(address)
            self.feed.remove_worker(address)

    def _find_fault(self, process: WorkerProcess, stats: dict[str, Any] | None, now: float) -> str | None:
        if stats is None:
            # The feed cannot watch a worker that does not listen yet.
            process.checks_stopped = process.checks_stopped + 1 if process.is_stopped() else 0
            return "was frozen as it started" if process.checks_stopped > _FROZEN_CHECKS else None
        if stats["state"] != "ready" and (stats["losses"] or now - process.listening_since > _CONNECT_S):
            return f"stopped answering ({stats['reason']})"
        if self._batch_timeout and stats["busy_seconds"] > self._batch_timeout:
            return f"outlasted batch_timeout, {self._batch_timeout} s"
        return f"hung on a batch for {stats['busy_seconds']:.0f} s" if stats["hung"] else None

    def _replace(self, process: WorkerProcess, fault: str) -> None:
        # A worker that is dying closes its connection a moment before it can be waited for.
        fault = process.describe_exit(wait=_POLL_S) or fault
        process.end()
        text = f"DataLoader worker {process.place} (pid {process.process.pid}) {fault}"
        self._exits.append(text)
        if process.address is None:
            self._failed_starts[process.place] += 1
        else:
            self._failed_starts[process.place] = 0
            self._dead_addresses.add(process.address)
        if self._failed_starts[process.place] >= _MAX_FAILED_STARTS:
            raise RuntimeError(f"{text}; it has exited unexpectedly before its first batch "
                               f"{_MAX_FAILED_STARTS} times in a row")
        _log.warning("%s, and is being replaced", text)
        replacement = WorkerProcess(self._context, self._launch, process.place)
        self._parts.processes[process.place] = replacement
        replacement.announce(self.feed.add_worker)


class _Parts:
    """Holds what must be ended, apart from its owner, so that the owner can be collected."""

    def __init__(self) -> None:
        self.remote_watch: RemoteWatch | None = None
        self.processes: list[WorkerProcess] = []
        self.feed: _native.RequestLoader | None = None
        self._last_stats: dict[str, Any] = {}

    def read_stats(self) -> LoaderStats:
        from headrace_feed.stats import from_native

        assert self.feed is not None
        return from_native(self._last_stats or self.feed.stats())

    def report_remote_faults(self, workers: list[dict[str, Any]]) -> None:
        if self.remote_watch is not None:
            self.remote_watch.report(workers, (process.address for process in self.processes))

    def close(self) -> None:
        if self.feed is not None:
            self._last_stats = self.feed.stats()
            # An epoch may be over before its first check.
            self.report_remote_faults(self._last_stats["workers"])
        processes, self.processes = self.processes, []
        for process in processes:
            process.ask_to_stop()
        deadline = time.monotonic() + (0 if util.is_exiting() else _STOP_GRACE_S)
        try:
            if self.feed is not None:
                self.feed.close()
            while processes:
                processes.pop().end(deadline)
        finally:
            for process in processes:
                process.end()


def _launch_for(loader: DataLoader[Any], seeds: EpochSeeds, ranks: tuple[int, int]) -> Launch:
    recipe = Recipe(loader.dataset, loader.collate_fn, loader.worker_init_fn)
    remote = loader._options.remote_addresses()
    if not remote:
        # The secret keeps the host's other users away, so its workers can be trusted.
        secret = os.urandom(32).hex()
        return Launch(recipe, loader.num_workers, seeds, ranks, _protocol.VERSION, secret, None, True)
    from ._identity import loader_identity

    name = loader_identity(loader, loader._options.dataset_name)
    key_file = None if loader._options.key_file is None else os.fsencode(loader._options.key_file)
    streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    if streams and len(set(remote)) < len(remote):
        raise ValueError("workers names an address twice, and each entry reads its own shard of a stream")
    places = loader.num_workers + (len(remote) if streams else 0)
    return Launch(recipe, places, seeds, ranks, name, None, key_file, loader._options.trust_workers)
