"""headrace's feed for PyTorch. Only a trainer imports torch, so a worker that uses numpy starts quickly.

The names in __all__ are public. The submodules are not.
"""
from headrace._native import has_cuda

from .batch import Batch, BatchId, Jagged
from .errors import BatchError, DatasetMismatchError, Error, NoRoomError, NoWorkerError, StateError
from .loader import Loader
from .permutation import Permutation
from .rank import rank_from_environment
from .stats import AwaitedBatch, LoaderStats, Percentiles, WorkerStats
from .worker import Worker
from .writer import BatchWriter

__all__ = [
    "AwaitedBatch", "Batch", "BatchError", "BatchId", "BatchWriter", "DatasetMismatchError", "Error",
    "Jagged", "Loader", "LoaderStats", "NoRoomError", "NoWorkerError", "Percentiles", "Permutation",
    "StateError", "Worker", "WorkerStats", "has_cuda", "rank_from_environment",
]
