"""Reads a sampler or an iterable dataset in batches, and takes its state by torchdata's protocol."""
from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

#: It has the state of the "iterable", of its "iterator", or of both.
Snapshot = dict[str, Any]


def is_stateful(value: object) -> bool:
    save: Any = getattr(value, "state_dict", None)
    if not callable(save) or not callable(getattr(value, "load_state_dict", None)):
        return False
    try:
        inspect.signature(save).bind()
    except TypeError:
        # It needs arguments, so it follows a protocol of its own, as MosaicML's StreamingDataset does.
        return False
    except ValueError:
        # A native method may have no signature.
        pass
    return True


class Source:
    """One pass over an iterable. With a batch size, each draw is a list of that many items."""

    def __init__(self, iterable: Iterable[Any], batch_size: int | None = None,
                 drop_last: bool = False) -> None:
        self._iterable = iterable
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._iterator: Iterator[Any] | None = None
        self._stateful: dict[str, Any] = {"iterable": iterable} if is_stateful(iterable) else {}
        self._has_loaded = False
        #: The iterator has been seen to end.
        self.drained = False

    def open(self, snapshot: Snapshot | None = None) -> Iterator[Any]:
        """The first draw does this, if nothing has before."""
        saved = copy.deepcopy(snapshot or {})
        self.drained = False
        self._load("iterable", saved)
        self._iterator = iter(self._iterable)
        # An iterable that is its own iterator is loaded twice, since iter() may have rewound it.
        if is_stateful(self._iterator):
            self._stateful["iterator"] = self._iterator
        self._load("iterator", saved)
        return self._iterator

    def draw(self) -> Any:
        """Raises StopIteration at the end."""
        if self.drained:
            raise StopIteration
        iterator = self.open() if self._iterator is None else self._iterator
        # islice would call iter() again, which rewinds an iterable that is its own iterator.
        items = list(map(next, itertools.repeat(iterator, self._batch_size or 1)))
        self._forget_loaded_state()
        self.drained = len(items) < (self._batch_size or 1)
        if self.drained and (self._drop_last or not items):
            raise StopIteration
        return items if self._batch_size else items[0]

    def snapshot(self) -> Snapshot | None:
        """Gives None if there is no state to take.

        That is so at the end too. By then some iterables have rewound for their next pass and others have
        not, so the state would not say whether anything is left.
        """
        if not self._stateful or self.drained:
            return None
        try:
            return {name: copy.deepcopy(part.state_dict()) for name, part in self._stateful.items()}
        except NotImplementedError:
            return None
        except Exception:
            # Many set their position only in __iter__.
            if self._iterator is None:
                return None
            raise

    def _load(self, name: str, saved: Snapshot) -> None:
        if name not in saved:
            return
        if name not in self._stateful:
            raise ValueError(f"the state was saved from an {name} with state_dict and load_state_dict, and "
                             f"this {type(self._iterable).__name__} has none")
        self._stateful[name].load_state_dict(saved[name])
        self._has_loaded = True

    def _forget_loaded_state(self) -> None:
        """Hugging Face's streams apply a state when they are first read, and again in every later epoch."""
        if self._has_loaded and hasattr(self._iterable, "_starting_state_dict"):
            self._stateful["iterable"].load_state_dict({})
        self._has_loaded = False
