"""A loader's figures. <headrace/feed/types/stats.hpp> describes each."""
from dataclasses import dataclass
from typing import Any, Literal

from .batch import BatchId


@dataclass(frozen=True)
class Percentiles:
    p50: float = 0
    p90: float = 0
    p99: float = 0


@dataclass(frozen=True)
class AwaitedBatch:
    id: BatchId
    worker: str
    age_seconds: float


@dataclass(frozen=True)
class WorkerStats:
    address: str
    state: Literal["connecting", "ready", "refused"]
    reason: str
    transport: str
    threads: int
    batches: int
    bytes: int
    batches_per_second: float
    make_seconds: float
    transfer_seconds: float
    losses: int
    busy_seconds: float = 0
    hung: bool = False
    bytes_lent: int = 0


@dataclass(frozen=True)
class LoaderStats:
    batches: int
    bytes: int
    skipped: int
    asked_again: int
    late_copies: int
    failures: int
    last_failure: str
    stall_seconds: float
    stall_fraction: float
    bottleneck: Literal["trainer", "workers", "network", "prefetch", "batch"]
    queue_depth: int
    prefetch: int
    memory_used: int
    memory_cap: int
    workers: list[WorkerStats]
    awaited: AwaitedBatch | None = None
    wait_seconds: Percentiles = Percentiles()
    make_seconds: Percentiles = Percentiles()


def from_native(fields: dict[str, Any]) -> LoaderStats:
    fields = dict(fields)
    fields["workers"] = [WorkerStats(**worker) for worker in fields["workers"]]
    if fields["awaited"]:
        id, worker, age = fields["awaited"]
        fields["awaited"] = AwaitedBatch(BatchId(*id), worker, age)
    for name in ("wait_seconds", "make_seconds"):
        fields[name] = Percentiles(*fields[name])
    return LoaderStats(**fields)
