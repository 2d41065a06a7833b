"""The arguments that headrace.DataLoader has beyond torch's."""
from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ._arguments import as_count, as_flag, as_optional_path, as_seconds, as_text, as_texts, wrong_type


class Options(NamedTuple):
    """Holds them as they were given. DataLoader describes each."""

    workers: Sequence[str] | None
    device: torch.device | str | int | None
    key_file: str | os.PathLike[str] | None
    trust_workers: bool
    dataset_name: str | None
    pool_bytes: int | None
    batch_timeout: float | None
    snapshot_every_n_steps: int

    def remote_addresses(self) -> list[str]:
        return [address.decode() for address in as_texts("workers", self.workers or ())]

    def check(self) -> None:
        if self.workers is not None and not hasattr(self.workers, "__len__"):
            raise wrong_type("workers", 'a list of "host:port" (num_workers counts local ones)', self.workers)
        self.remote_addresses()
        as_flag("trust_workers", self.trust_workers)
        as_optional_path("key_file", self.key_file)
        if self.device is not None and not isinstance(self.device, int):
            torch.device(self.device)
        if self.dataset_name is not None:
            as_text("dataset_name", self.dataset_name)
        if self.pool_bytes is not None:
            as_count("pool_bytes", self.pool_bytes)
        if self.batch_timeout is not None:
            as_seconds("batch_timeout", self.batch_timeout)
        if as_count("snapshot_every_n_steps", self.snapshot_every_n_steps) == 0:
            raise ValueError("snapshot_every_n_steps must be at least 1")
