"""The library's errors. The native module finds them here by name."""
from .batch import BatchId


class Error(RuntimeError):
    """The base of the library's errors. Its text names the cause."""


class ArgumentError(Error, ValueError):
    """The library refused an argument. Programs catch it as either of its bases."""


class BatchError(Error):
    """A worker's code raised for this batch. The text has its message and traceback."""

    def __init__(self, text: str, id: tuple[int, int, int]) -> None:
        # Both are arguments, so that it can be pickled.
        super().__init__(text, id)
        self.id = BatchId(*id)

    def __str__(self) -> str:
        return str(self.args[0])


class NoWorkerError(Error):
    """No worker was available for no_worker_timeout."""


class DatasetMismatchError(Error):
    """The workers, or a saved state, are of another dataset."""


class NoRoomError(Error):
    """A batch is larger than the memory for it, or batches that are still held fill that memory."""


class StateError(Error):
    """A saved state is damaged, or is of another run."""
