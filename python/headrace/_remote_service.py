"""What `headrace worker` does once it has the user's factory. Its processes are forked with the dataset."""
from __future__ import annotations

import argparse
import functools
import gc
import json
import os
import secrets
import signal
import socket
from collections.abc import Callable
from typing import Any

from torch.utils import data

from . import _native, _serving
from ._identity import ProbeError, dataset_identity
from ._recipe import Recipe
from ._remote import CommandError, Listen
from ._remote_maker import RemoteMaker
from ._seeding import EpochSeeds
from ._supervisor import DRAIN_LIMIT_S, Pulse, StartError, Supervisor

# A process that waits for requests runs its signal handlers, and beats, this often.
_POLL_S = 0.1


def serve(factory: Callable[[], Any], ports: list[int], args: argparse.Namespace) -> int:
    """Gives the command's exit status."""
    # This comes first, because a pool of threads that the factory started would hang the forked processes.
    _serving.prepare_process()
    recipe, batched = _load(factory, args.factory)
    streams = isinstance(recipe.dataset, data.IterableDataset)

    def serve_one(identity: str, number: int, pulse: Pulse) -> None:
        address = args.listen.address(ports[number])
        maker = RemoteMaker(recipe, lambda: _load(factory, args.factory)[0], pulse.beat,
                            f"in the DataLoader worker at {_as_dialled(args.listen, ports[number])}",
                            args.trust_trainers)
        # A stream is set up for each place that it is asked for.
        if not streams:
            recipe.set_up(number, len(ports), EpochSeeds(secrets.randbits(62), 0, None), (1, 0))
        key_file = None if args.key_file is None else os.fsencode(args.key_file)
        worker = _native.RequestWorker(address, dataset=identity, secret=None, key_file=key_file,
                                       trust_network=args.trust_network, local=False, sibling_ports=ports)
        signal.signal(signal.SIGTERM, lambda *_: worker.drain(DRAIN_LIMIT_S))
        pulse.on_listening()
        while worker.run(maker, _POLL_S):
            pulse.beat()

    def announce() -> None:
        # Each address that a trainer is given reads one shard of a stream.
        addresses = [_as_dialled(args.listen, port) for port in (ports if streams else ports[:1])]
        print(f"listening: workers={json.dumps(addresses)}", flush=True)

    try:
        identity = dataset_identity(recipe, batched, args.dataset_name)
        # The collector would write to every page that the processes share.
        gc.freeze()
        supervisor = Supervisor(functools.partial(serve_one, identity), len(ports), args.batch_timeout)
        return supervisor.run(announce)
    except (ProbeError, StartError) as error:
        raise CommandError(str(error)) from None


def _load(factory: Callable[[], Any], name: str) -> tuple[Recipe, bool]:
    """Gives the recipe, and whether its collate_fn takes a list of samples."""
    try:
        made = factory()
    except Exception as error:
        raise CommandError(f"{name} raised {error!r}") from error
    if isinstance(made, data.DataLoader):
        return Recipe(made.dataset, made.collate_fn, made.worker_init_fn), made._auto_collation
    # Torch takes anything that can be indexed, but these two are more likely a mistake.
    indexed = hasattr(type(made), "__getitem__") and not isinstance(made, (str, tuple))
    if not indexed and not isinstance(made, data.IterableDataset):
        raise CommandError(f"{name} gave an object of type {type(made).__name__}, and must give a Dataset, "
                           "an IterableDataset or a DataLoader")
    return Recipe(made, data.default_collate, None), True


def _as_dialled(listen: Listen, port: int) -> str:
    hosts = [socket.gethostname() if host in ("0.0.0.0", "::") else host for host in listen.hosts]
    return Listen(hosts, port).address(port)
