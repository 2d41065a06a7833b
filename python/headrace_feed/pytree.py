"""Makes Batch and Jagged containers for torch's tree_map and its kin, which know a dict by its exact type."""
import functools
import threading
from collections.abc import Iterable
from typing import Any

from .batch import Batch, BatchId, Jagged

_lock = threading.Lock()


class _Names(tuple[str, ...]):
    """A batch's structure. The id is not compared, so two batches can be mapped together."""

    id: BatchId | None = None


def _flatten_batch(batch: Batch) -> tuple[list[Any], _Names]:
    names = _Names(batch.keys())
    names.id = getattr(batch, "id", None)
    return list(batch.values()), names


def _unflatten_batch(values: Iterable[Any], names: _Names) -> Batch:
    batch = Batch(zip(names, values))
    if names.id is not None:
        batch.id = names.id
    return batch


def _flatten_jagged(rows: Jagged) -> tuple[list[Any], tuple[str, ...]]:
    names = ("values", "offsets") if rows.inverse is None else ("values", "offsets", "inverse")
    return [getattr(rows, name) for name in names], names


def _unflatten_jagged(values: Iterable[Any], _: object) -> Jagged:
    return Jagged(*values)


def _flatten_with_keys(flatten: Any, key: Any, tree: object) -> tuple[list[tuple[Any, Any]], Any]:
    values, names = flatten(tree)
    return [(key(name), value) for name, value in zip(names, values)], names


@functools.cache
def register() -> None:
    """Imports torch. A program that has registered either class itself keeps its own functions."""
    from torch.utils import _pytree as pytree

    nodes: list[tuple[type, Any, Any, Any]] = [
        (Batch, _flatten_batch, _unflatten_batch, pytree.MappingKey),
        (Jagged, _flatten_jagged, _unflatten_jagged, pytree.GetAttrKey),
    ]
    with _lock:
        for kind, flatten, unflatten, key in nodes:
            if kind not in pytree.SUPPORTED_NODES:
                pytree.register_pytree_node(
                    kind, flatten, unflatten, serialized_type_name=f"headrace_feed.{kind.__name__}",
                    to_dumpable_context=list, from_dumpable_context=_Names,
                    flatten_with_keys_fn=functools.partial(_flatten_with_keys, flatten, key))
