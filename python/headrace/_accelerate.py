"""Makes Accelerate build headrace's loader wherever it would build torch's or torchdata's."""
from __future__ import annotations

import functools
import importlib
from typing import Any

# Accelerate copies a fixed list of attributes from one loader to the next. This one is added to that list,
# and holds all of headrace's own arguments. Listed singly, `device` would clash with its wrapper's.
_OWN_ARGUMENTS = "_headrace_arguments"


@functools.cache
def patch_accelerate() -> None:
    """From now on, every loader that Accelerate prepares in this process is a headrace.DataLoader.

    That covers `Accelerator.prepare`, `skip_first_batches` and the `Trainer` of transformers. Without this
    call they build torch's loader, even from a headrace.DataLoader. Call it in every rank. A second call does
    nothing.
    """
    module: Any = importlib.import_module("accelerate.data_loader")
    from ._loader import DataLoader

    def build_loader(dataset: Any, **keywords: Any) -> DataLoader[Any]:
        own_arguments = keywords.pop(_OWN_ARGUMENTS, {})
        return DataLoader(dataset, **keywords, **own_arguments)

    setattr(DataLoader, _OWN_ARGUMENTS, property(lambda loader: loader._options._asdict()))
    module._PYTORCH_DATALOADER_KWARGS[_OWN_ARGUMENTS] = {}
    module.DataLoader = build_loader
    _bypass_torchdata(module.DataLoaderAdapter)
    _keep_state_before_dispatch(module.DataLoaderDispatcher)


def _bypass_torchdata(adapter: Any) -> None:
    """With use_stateful_dataloader the adapter builds torchdata's loader, but `save_state` needs the flag."""
    initialise = adapter.__init__

    def __init__(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **keywords: Any) -> None:
        initialise(self, dataset, **keywords)
        self.use_stateful_dataloader = use_stateful_dataloader

    adapter.__init__ = __init__


def _keep_state_before_dispatch(dispatcher: Any) -> None:
    """The dispatcher reads one batch ahead for each rank, and corrects only torchdata's state for that."""
    fetch = dispatcher._fetch_batches

    def _fetch_batches(self: Any, iterator: Any) -> Any:
        state = self.base_dataloader.state_dict()
        fetched = fetch(self, iterator)
        self.dl_state_dict = state
        return fetched

    dispatcher._fetch_batches = _fetch_batches
