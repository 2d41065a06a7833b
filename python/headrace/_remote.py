"""The command `headrace worker`. It checks all that it can before it imports torch and the user's code."""
from __future__ import annotations

import argparse
import contextlib
import errno
import importlib
import importlib.util
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _native

# A worker of the feed lists no more siblings than this.
_MAX_PROCESSES = 256


class CommandError(Exception):
    """Its text is for the user, who needs no traceback of this package."""


class Listen(NamedTuple):
    """The hosts are the rails of one worker."""

    hosts: list[str]
    port: int

    def address(self, port: int) -> str:
        return ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host in self.hosts)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = ("Makes batches for DataLoaders that name this host in workers=[...]. "
                          "SIGTERM or Ctrl-C drains it, and a second one kills it.")
    parser.add_argument("factory", metavar="MODULE:FACTORY",
                        help="a function of no arguments that returns a Dataset or a DataLoader, or such an "
                             "object itself; the module may be in the current directory")
    parser.add_argument("--listen", metavar="HOST:PORT", type=_parse_listen, default="127.0.0.1:0",
                        help="further processes take the next ports; port 0 takes free ones "
                             "(default: %(default)s)")
    parser.add_argument("--processes", metavar="N", type=_parse_processes, default=1,
                        help="how many batches are made at once (default: %(default)s)")
    parser.add_argument("--key-file", metavar="FILE",
                        help="admit only trainers that have this key as key_file")
    parser.add_argument("--trust-network", action="store_true",
                        help="listen beyond loopback with no key, for anyone who reaches the ports")
    parser.add_argument("--trust-trainers", action="store_true",
                        help="unpickle any object in a trainer's indices or stream states, which lets "
                             "trainers run code here")
    parser.add_argument("--dataset-name", metavar="NAME",
                        help="serve trainers that give this dataset_name, and compare no samples")
    parser.add_argument("--batch-timeout", metavar="SECONDS", type=_parse_timeout, default=300,
                        help="replace a process that spends longer on a batch (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    _log_to_stderr()
    # There is nothing to drain until the supervisor takes these over.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        with contextlib.ExitStack() as reservations:
            _check_access(args)
            ports = _reserve_ports(args.listen, args.processes, reservations)
            if importlib.util.find_spec("torch") is None:
                raise CommandError("it needs PyTorch, which is not installed: run `pip install torch`")
            factory = _find_factory(args.factory)
            from ._remote_service import serve

            status = serve(factory, ports, args)
        return status
    except CommandError as error:
        if error.__cause__ is not None:
            traceback.print_exception(error.__cause__)
        print(f"headrace worker: {error}", file=sys.stderr)
        return 1


def _parse_listen(text: str) -> Listen:
    rails = [rail.strip().rpartition(":") for rail in text.split(",")]
    if not all(host and port.isascii() and port.isdigit() and int(port) < 65536 for host, _, port in rails):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 127.0.0.1:7000, 0.0.0.0:7000 or [::1]:7000")
    if len({int(port) for _, _, port in rails}) > 1:
        raise argparse.ArgumentTypeError(f"the addresses in {text!r} must have the same port")
    return Listen([host.strip("[]") for host, _, _ in rails], int(rails[0][2]))


def _parse_processes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= int(text) <= _MAX_PROCESSES:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {_MAX_PROCESSES}")


def _parse_timeout(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, at least 1")


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("headrace worker: %(message)s"))
    log = logging.getLogger("headrace")
    log.addHandler(handler)
    log.propagate = False


def _check_access(args: argparse.Namespace) -> None:
    """Has the library judge the hosts and the key, by listening for a moment on a free port."""
    import headrace_feed  # It needs numpy, and `headrace doctor` must run without that.

    key_file = None if args.key_file is None else os.fsencode(args.key_file)
    try:
        _native.RequestWorker(args.listen.address(0), dataset="", secret=None, key_file=key_file,
                              trust_network=args.trust_network, local=False).stop()
    except headrace_feed.Error as error:
        if "trust_network" not in str(error):
            raise CommandError(str(error)) from None
        raise CommandError(f"{args.listen.address(args.listen.port)} is beyond loopback, so anyone who "
                           "reaches it could read the dataset. Give --key-file FILE, or --trust-network if "
                           "all hosts of the network are trusted") from None


def _reserve_ports(listen: Listen, count: int, reservations: contextlib.ExitStack) -> list[int]:
    """Gives each process's port.

    A socket that is bound but does not listen lets a process listen there, and keeps the kernel from giving
    the port to another program while that process is restarted.
    """
    if listen.port + count > 65536:
        raise CommandError(f"{count} processes need ports from {listen.port} on; the last port is 65535")
    ports = []
    for number in range(count):
        port = listen.port + number if listen.port else 0
        for host in listen.hosts:
            port = _reserve_port(host, port, reservations)
        ports.append(port)
    return ports


def _reserve_port(host: str, port: int, reservations: contextlib.ExitStack) -> int:
    failure = ""
    for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            holder = reservations.enter_context(socket.socket(family, kind))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            return int(holder.getsockname()[1])
        except OSError as error:
            failure = str(error.strerror)
            if error.errno == errno.EADDRINUSE:
                failure += "; each process needs a port, so free that one, or start from another or from 0"
                break
    raise CommandError(f"cannot listen on {Listen([host], port).address(port)}: {failure}")


def _find_factory(name: str) -> Callable[[], Any]:
    module_name, _, path = name.partition(":")
    if not all(module_name.split(".")) or not path or "/" in module_name:
        raise CommandError(f"{name!r} is not like MODULE:FACTORY; for make() in data.py, write data:make")
    sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            places = f"in {os.getcwd()} or on Python's path"
            advice = "; name it without .py" if module_name.endswith(".py") else ""
            raise CommandError(f"there is no module {module_name!r} {places}{advice}") from None
        if isinstance(error, SystemExit) and not error.code:
            raise
        raise CommandError(f"importing {module_name!r} raised {error!r}") from error
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise CommandError(f"the module {module_name!r} has no {path!r}")
        found = getattr(found, attribute)
    holds_samples = hasattr(type(found), "__getitem__") or hasattr(type(found), "__iter__")
    factory: Callable[[], Any] = found if callable(found) and not holds_samples else lambda: found
    return factory
