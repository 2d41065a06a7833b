"""The global generators of torch's CPU, NumPy and `random`: seeding them, and saving their states."""
from __future__ import annotations

import array
import base64
import contextlib
import hashlib
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

#: It holds only plain values, so that JSON takes it, and torch.load with weights_only.
RandomState = dict[str, Any]


class EpochSeeds(NamedTuple):
    #: This is what torch draws for each new iterator.
    base: int
    #: This many epochs have begun since that draw. Only persistent workers go without a new one.
    age: int
    #: All ranks shuffle a DataPipe by this.
    shared: int | None


def batch_seed(seeds: EpochSeeds, rank: int, number: int) -> bytes:
    """Saved states rely on this, so it must never change."""
    return hashlib.blake2b(struct.pack("<4Q", seeds.base, seeds.age, rank, number), digest_size=20).digest()


def seed_batch(seed: bytes) -> None:
    # All three are Mersenne Twisters, so one number for all would give them the same draws.
    for_torch, for_random, for_numpy = struct.unpack("<QQI", seed)
    torch.default_generator.manual_seed(for_torch >> 1)
    random.seed(for_random)
    numpy.random.seed(for_numpy)


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seeds a new worker as torch does."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    numpy.random.seed(torch.utils.data._utils.worker._generate_state(base_seed, worker_id))


def generator_state(generator: torch.Generator) -> str:
    return _as_text(generator.get_state().numpy())


def restore_generator(generator: torch.Generator, state: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))


def capture() -> RandomState:
    version, words, gauss = random.getstate()
    # NumPy's takes 12 ms to import, and has no seed worth keeping until then.
    name, keys, *rest = numpy.random.get_state() if "numpy.random" in sys.modules else (None, b"")
    return {"torch": generator_state(torch.default_generator),
            "random": [version, _as_text(array.array("I", words)), gauss],
            "numpy": [name, _as_text(keys), *rest]}


def restore(state: RandomState) -> None:
    restore_generator(torch.default_generator, state["torch"])
    version, words, gauss = state["random"]
    random.setstate((version, tuple(array.array("I", base64.b64decode(words))), gauss))
    name, keys, *rest = state["numpy"]
    if name is not None:
        numpy.random.set_state((name, numpy.frombuffer(base64.b64decode(keys), numpy.uint32), *rest))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace on the generators."""
    states = torch.default_generator.get_state(), random.getstate(), numpy.random.get_state(legacy=False)
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        random.setstate(states[1])
        numpy.random.set_state(states[2])


def _as_text(words: Any) -> str:
    return base64.b64encode(words).decode()
