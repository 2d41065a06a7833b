"""The trainer's side."""
from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from headrace import _native as native
from headrace._arguments import (as_choice, as_count, as_flag, as_optional_path, as_seconds, as_text,
                                 as_texts, require_callable)

from . import pytree
from .batch import Batch, BatchId
from .stats import LoaderStats, from_native

# How long Ctrl-C may go unnoticed.
POLL_S = 0.05


class Loader:
    """Pulls one rank's batches from any number of workers, on a thread of its own.

    The options are those of `LoaderOptions` in C++, with times in seconds. `memory` is "host", "pinned",
    "cuda" or "cuda:N". Pinned or CUDA memory is reused only after the work in the stream that was current
    when its batch was taken. `convert` makes a tensor from a DLPack producer; it is torch.from_dlpack unless
    given. `key_file` holds the workers' key. A `batch_timeout` of None or 0 sets none. Any thread may use
    it, and leaving a `with` block closes it.
    """

    def __init__(self, workers: Iterable[str], *, seed: int = 0, rank: int = 0, world_size: int = 1,
                 prefetch: int = 0, memory: str = "host", pool_bytes: int = 0,
                 order: Literal["repeatable", "first_ready"] = "repeatable", pad: bool = False,
                 on_error: Literal["raise", "retry", "skip"] = "raise", retries: int = 3, dataset: str = "",
                 no_worker_timeout: float = 60, worker_timeout: float = 2, hold_timeout: float = 2,
                 key_file: str | os.PathLike[str] | None = None,
                 convert: Callable[[Any], Any] | None = None, batch_timeout: float | None = 0,
                 second_tries: bool = True, uneven: bool = False, prefetch_next_epoch: bool = True) -> None:
        if not isinstance(memory, str) or not re.fullmatch(r"host|pinned|cuda(:[0-9]{1,9})?", memory):
            raise ValueError(f"memory must be 'host', 'pinned', 'cuda' or 'cuda:N', not {memory!r}")
        if convert is None:
            import torch

            convert = torch.from_dlpack
        require_callable("convert", convert)
        self._convert = convert
        self._gpu = _gpu_of(memory)
        self._fenced = native.has_cuda and memory != "host"
        self._native = native.Loader(
            as_texts("workers", workers), as_count("seed", seed), as_count("rank", rank, 32),
            as_count("world_size", world_size, 32), as_count("prefetch", prefetch), memory == "pinned",
            self._gpu, as_count("pool_bytes", pool_bytes),
            as_choice("order", order, "repeatable", "first_ready") == "first_ready", as_flag("pad", pad),
            as_choice("on_error", on_error, "raise", "retry", "skip"), as_count("retries", retries, 32),
            as_text("dataset", dataset), as_seconds("no_worker_timeout", no_worker_timeout),
            as_seconds("worker_timeout", worker_timeout), as_seconds("hold_timeout", hold_timeout),
            as_optional_path("key_file", key_file),
            0 if batch_timeout is None else as_seconds("batch_timeout", batch_timeout),
            as_flag("second_tries", second_tries), as_flag("uneven", uneven),
            as_flag("prefetch_next_epoch", prefetch_next_epoch))

    def epoch(self, number: int) -> Iterator[Batch]:
        """Starts this epoch, or goes on if the loader is part-way through it, as after restore or a break.

        A loop that took the last batch but did not ask for another, as zip and islice do, left part-way too,
        with nothing to go on to. restart_epoch always gives the whole epoch.

        A next() that raises has consumed nothing, and may be called again. That holds for the library's
        errors, for those of `convert`, and for Ctrl-C or any other signal handler that raises.
        """
        return _Epoch(self._native, number, False, self._wrap)

    def restart_epoch(self, number: int) -> Iterator[Batch]:
        """Starts this epoch from its first batch, whatever has been consumed of it."""
        return _Epoch(self._native, number, True, self._wrap)

    @property
    def current_epoch(self) -> int:
        """The epoch that was last started or restored."""
        return self._native.current_epoch()

    def __len__(self) -> int:
        """The batches of a whole epoch for this rank. It blocks until a worker has answered."""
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

        Ranks of another world size share that out as they would a whole epoch. Raises StateError or
        DatasetMismatchError, and then changes nothing.
        """
        self._native.restore(as_text("state", state))

    def restore_all(self, states: Iterable[str]) -> None:
        """Does the same from the states of all ranks, in any order.

        Unlike one state, these serve another world size though the ranks were not in step, as with
        order="first_ready" or on_error="skip".
        """
        self._native.restore_all(as_texts("states", states))

    def add_worker(self, address: str) -> None:
        """Returns at once. Raises Error for a malformed address."""
        self._native.add_worker(as_text("address", address))

    def remove_worker(self, address: str) -> bool:
        """False if none was added by that name. Its batches are asked of the others."""
        return self._native.remove_worker(as_text("address", address))

    def stats(self) -> LoaderStats:
        """A snapshot."""
        return from_native(self._native.stats())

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
        try:
            batch = Batch({name: self._convert(tensor) for name, tensor in taken.tensors().items()})
        except StopIteration as error:
            # It would end the trainer's loop without a word.
            raise RuntimeError("convert raised StopIteration") from error
        batch.id = BatchId(*taken.id())
        batch.address, batch.nbytes = taken.span()
        torch = sys.modules.get("torch")
        if torch:
            pytree.register()
        if self._fenced and torch and torch.cuda.is_initialized():
            taken.stream = torch.cuda.current_stream(self._gpu).cuda_stream
        return batch


class _Epoch(native.Epoch):
    """Its __next__ is native, since a signal handler can raise between any two lines of Python."""

    def __init__(self, loader: native.Loader, number: int, afresh: bool,
                 wrap: Callable[[native.Batch], Batch]) -> None:
        super().__init__(loader, as_count("number", number), afresh)
        self._wrap = wrap

    def __iter__(self) -> _Epoch:
        return self

    def _poll_seconds(self) -> float:
        return POLL_S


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
