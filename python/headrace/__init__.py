"""A faster DataLoader that survives its workers, and an Engine that moves tensors between processes.

The names in __all__ are public. torch is imported only when a name that needs it is used.
"""
import importlib.util
import os
from typing import TYPE_CHECKING

from . import _native
from ._accelerate import patch_accelerate

__all__ = [
    "Channel", "DataLoader", "Engine", "Error", "Listener", "PieceList", "Request", "Result", "TransferError",
    "WeightPublisher", "WeightSubscriber", "Window", "__version__", "get_include", "patch_accelerate",
]

__version__: str = _native.version


def get_include() -> str:
    """Gives the folder to pass to a compiler's -I for the C++ headers, such as <headrace/feed.hpp>."""
    # In an editable installation the headers are beside the module, and not beside this file.
    return os.path.join(os.path.dirname(_native.__file__), "include")


if TYPE_CHECKING:
    from ._engine import Channel, Engine, Error, Listener, PieceList, Request, Result, TransferError, Window
    from ._loader import DataLoader
    from ._weights import WeightPublisher, WeightSubscriber
else:
    def __getattr__(name):
        if name in ("WeightPublisher", "WeightSubscriber"):
            return getattr(importlib.import_module("._weights", __name__), name)
        if name in __all__ and name != "DataLoader":
            return getattr(importlib.import_module("._engine", __name__), name)
        if name != "DataLoader":
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        if importlib.util.find_spec("torch") is None:
            raise ModuleNotFoundError("headrace.DataLoader needs PyTorch, which is not installed: "
                                      "run `pip install torch`", name="torch")
        from ._loader import DataLoader
        return DataLoader
