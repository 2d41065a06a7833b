"""A dataset's identity, which a trainer and its remote workers must share, and the words of a refusal.

It is the dataset's name in the feed: _protocol.VERSION, and then fields of the form key=value.
"""
from __future__ import annotations

import hashlib
import multiprocessing
import re
import weakref
from typing import Any
from urllib.parse import quote

from torch.utils import data

from . import _attributes, _protocol
from ._probe import ProbeError, has_default_collation, probe
from ._recipe import Recipe

__all__ = ["ProbeError", "dataset_identity", "explain_refusals", "loader_identity"]

# The feed allows 1024 bytes for all the fields.
_MAX_FIELD = 200
# The feed refuses a worker of another dataset in these words.
_REFUSAL = re.compile(r'it serves the dataset "(.*?)" of \d+ batches, not "([^"]*)"')
_NAME_THEM = "give the DataLoader a dataset_name, and `headrace worker` the same --dataset-name"

#: This has each loader's identity, with a snapshot of what it was computed from.
_known: weakref.WeakKeyDictionary[Any, tuple[list[Any], str]] = weakref.WeakKeyDictionary()


def loader_identity(loader: data.DataLoader[Any], name: str | None) -> str:
    """It reads samples again only when an attribute of the dataset or of the two functions has changed."""
    recipe = Recipe(loader.dataset, loader.collate_fn, loader.worker_init_fn)
    if name is not None:
        return dataset_identity(recipe, loader._auto_collation, name)
    snapshot = [_length_of(loader.dataset), *map(_attributes.snapshot, recipe)]
    if loader not in _known or _known[loader][0] != snapshot:
        _known[loader] = snapshot, dataset_identity(recipe, loader._auto_collation, None,
                                                    loader.multiprocessing_context)
    return _known[loader][1]


def dataset_identity(recipe: Recipe, batched: bool, name: str | None, context: Any = None) -> str:
    """With `batched`, collate_fn takes a list of samples. Samples are read in forked processes by default."""
    if name is not None:
        return _join({"name": name, "length": _length_of(recipe.dataset)})
    if isinstance(recipe.dataset, data.IterableDataset) and _attributes.holds_one_shot_source(recipe.dataset):
        samples = batch = "unread"
    else:
        samples, batch = probe(recipe, batched, context or multiprocessing.get_context("fork"))
    # The module is left out, since a trainer's script is __main__ there and has its own name on a worker.
    return _join({"class": type(recipe.dataset).__name__, "length": _length_of(recipe.dataset),
                  "samples": samples, "collation": "default" if has_default_collation(recipe) else batch})


def explain_refusals(text: str) -> str:
    """Rewords each of the feed's refusals in the text, to say what differs and what to do."""
    return _REFUSAL.sub(lambda refusal: _explain(*refusal.groups()), text)


def _length_of(dataset: Any) -> str:
    # A stream's length is an estimate, which may depend on the rank.
    if isinstance(dataset, data.IterableDataset):
        return "stream"
    try:
        return str(len(dataset))
    except (TypeError, NotImplementedError):
        return "unknown"


def _join(fields: dict[str, str]) -> str:
    return " ".join([_protocol.VERSION, *(f"{key}={_spell(value)}" for key, value in fields.items())])


def _spell(value: str) -> str:
    spelled = quote(value, safe="/:", errors="surrogateescape")
    if len(spelled) <= _MAX_FIELD:
        return spelled
    return f"{spelled[:_MAX_FIELD]}...{hashlib.blake2b(spelled.encode(), digest_size=8).hexdigest()}"


def _split(identity: str) -> dict[str, str]:
    """The values stay as they are spelled, and so hold no control characters from another host."""
    return {key: value for key, _, value in (field.partition("=") for field in identity.split(" ")[1:])}


def _explain(theirs: str, ours: str) -> str:
    version = theirs.partition(" ")[0]
    if not version.startswith(_protocol.VERSION.partition("/")[0] + "/"):
        return (f'it is a plain worker of the feed, for the dataset "{theirs}", and this DataLoader speaks '
                f"{_protocol.VERSION}; start it with `headrace worker`")
    if version != _protocol.VERSION:
        return (f"it speaks {version}, and this DataLoader {_protocol.VERSION}; install the same headrace on "
                "both hosts")
    there, here = _split(theirs), _split(ours)

    def both(key: str) -> str:
        return f"{there.get(key, 'none')} there, {here.get(key, 'none')} here"

    if there.get("name") != here.get("name"):
        return f"its dataset has another name ({both('name')}): {_NAME_THEM}"
    if there.get("length") != here["length"]:
        return f"its dataset differs in length ({both('length')}): have its factory build the same one"
    if there.get("class") != here.get("class"):
        difference = f"its dataset differs in class ({both('class')})"
    elif there.get("samples") != here.get("samples"):
        difference = (f"its dataset differs in its samples ({both('samples')}), as from other files, "
                      "transforms, worker_init_fn or set_epoch")
    else:
        difference = (f"its dataset differs in collate_fn ({both('collation')}), so its factory must return "
                      "a DataLoader with the trainer's")
    return f"{difference}. To use it all the same, {_NAME_THEM}"
