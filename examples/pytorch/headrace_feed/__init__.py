"""headrace's feed for PyTorch. Only a trainer imports torch, so a worker that uses numpy starts quickly.

The names in __all__ are public. The submodules and _headrace_feed are not.
"""
from _headrace_feed import has_cuda, rank_from_environment

from .batch import Batch, BatchId, Jagged
from .errors import BatchError, DatasetMismatchError, Error, NoRoomError, NoWorkerError, StateError
from .loader import Loader
from .permutation import Permutation
from .stats import LoaderStats, WorkerStats
from .worker import Worker
from .writer import BatchWriter

__all__ = [
    "Batch", "BatchError", "BatchId", "BatchWriter", "DatasetMismatchError", "Error", "Jagged", "Loader",
    "LoaderStats", "NoRoomError", "NoWorkerError", "Permutation", "StateError", "Worker", "WorkerStats",
    "has_cuda", "rank_from_environment",
]
