"""The trainer's side."""
from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import _headrace_feed as native

from .batch import Batch, BatchId
from .stats import LoaderStats, WorkerStats

# How long Ctrl-C may go unnoticed.
POLL_S = 0.05


class Loader:
    """Pulls one rank's batches from any number of workers, on a thread of its own.

    The options are those of `LoaderOptions` in C++, with times in seconds. `memory` is "host", "pinned",
    "cuda" or "cuda:N". Pinned or CUDA memory is reused only after the work in the stream that was current
    when its batch was taken. `convert` makes a tensor from a DLPack producer; it is torch.from_dlpack unless
    given. `key_file` holds the workers' key. Any thread may use it, and leaving a `with` block closes it.
    """

    def __init__(self, workers: Iterable[str], *, seed: int = 0, rank: int = 0, world_size: int = 1,
                 prefetch: int = 0, memory: str = "host", pool_bytes: int = 0,
                 order: Literal["repeatable", "first_ready"] = "repeatable", pad: bool = False,
                 on_error: Literal["raise", "retry", "skip"] = "raise", retries: int = 3, dataset: str = "",
                 no_worker_timeout: float = 60, worker_timeout: float = 2, hold_timeout: float = 2,
                 key_file: str | os.PathLike[str] | None = None,
                 convert: Callable[[Any], Any] | None = None) -> None:
        if isinstance(workers, str):
            raise TypeError("workers must be a list of addresses, not one string")
        if order not in ("repeatable", "first_ready"):
            raise ValueError(f"order must be 'repeatable' or 'first_ready', not {order!r}")
        if not re.fullmatch(r"host|pinned|cuda(:[0-9]+)?", memory):
            raise ValueError(f"memory must be 'host', 'pinned', 'cuda' or 'cuda:N', not {memory!r}")
        if convert is None:
            import torch

            convert = torch.from_dlpack
        self._convert = convert
        self._gpu = _gpu_of(memory)
        self._fenced = native.has_cuda and memory != "host"
        self._native = native.Loader(list(workers), seed, rank, world_size, prefetch, memory == "pinned",
                                     self._gpu, pool_bytes, order == "first_ready", pad, on_error, retries,
                                     dataset, no_worker_timeout, worker_timeout, hold_timeout,
                                     None if key_file is None else os.fspath(key_file))

    def epoch(self, number: int) -> Iterator[Batch]:
        """Starts this epoch, or goes on if the loader is part-way through it, as after restore or a break.

        A next() that raises one of the library's errors has consumed nothing, and may be called again.
        """
        return _Epoch(self._native.epoch(number), self._wrap)

    @property
    def current_epoch(self) -> int:
        """The epoch that was last started or restored."""
        return self._native.current_epoch()

    def __len__(self) -> int:
        """The batches of an epoch for each rank. It blocks until a worker has answered."""
        while (steps := self._native.try_steps(POLL_S)) is None:
            pass
        return steps

    def __bool__(self) -> bool:
        """True, without the wait of len()."""
        return True

    def state(self) -> str:
        """A line for a checkpoint. It counts the batches consumed, not those prefetched."""
        return self._native.state()

    def restore(self, state: str) -> None:
        """Goes to where the state was taken: epoch(current_epoch) gives the rest.

        Raises StateError or DatasetMismatchError, and then changes nothing.
        """
        self._native.restore(state)

    def add_worker(self, address: str) -> None:
        """Returns at once. Raises Error for a malformed address."""
        self._native.add_worker(address)

    def remove_worker(self, address: str) -> bool:
        """False if none was added by that name. Its batches are asked of the others."""
        return self._native.remove_worker(address)

    def stats(self) -> LoaderStats:
        """A snapshot."""
        fields = self._native.stats()
        fields["workers"] = [WorkerStats(**worker) for worker in fields["workers"]]
        return LoaderStats(**fields)

    def prometheus(self) -> str:
        """The stats in Prometheus's text format."""
        return self._native.prometheus()

    def close(self) -> None:
        """Drops the workers. Tensors stay valid, and later calls raise Error."""
        self._native.close()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wrap(self, taken: native.Batch) -> Batch:
        batch = Batch({name: self._convert(tensor) for name, tensor in taken.tensors().items()})
        batch.id = BatchId(*taken.id())
        batch.address, batch.nbytes = taken.span()
        torch = sys.modules.get("torch")
        if self._fenced and torch and torch.cuda.is_initialized():
            taken.stream = torch.cuda.current_stream(self._gpu).cuda_stream
        return batch


class _Epoch(Iterator[Batch]):
    """Not a generator, which would end at its first error and keep the batch that it last gave."""

    def __init__(self, epoch: native.Epoch, wrap: Callable[[native.Batch], Batch]) -> None:
        self._native = epoch
        self._wrap = wrap
        self._ended = False

    def __next__(self) -> Batch:
        while not self._ended:
            over, taken = self._native.poll(POLL_S)
            if taken is not None:
                return self._wrap(taken)
            self._ended = over
        raise StopIteration


def _gpu_of(memory: str) -> int | None:
    kind, _, number = memory.partition(":")
    if kind != "cuda":
        return None
    if not native.has_cuda:
        raise ValueError("the module was built without CUDA's headers; set CUDA_HOME and build it again")
    if number:
        return int(number)
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
