"""Runs `headrace worker` in a fork of the test, which saves importing torch again."""
import faulthandler
import json
import logging
import multiprocessing
import os
import pathlib
import signal
import sys
import tempfile
import time
import types
import unittest
import warnings

import headrace
import psutil
import torch
from headrace import __main__ as command

LIMIT_S = 90

# A forked process cannot use its parent's pool of threads.
torch.set_num_threads(1)
multiprocessing.set_start_method("fork", force=True)
# Most of these tests lose a worker on purpose.
logging.getLogger("headrace").addHandler(logging.NullHandler())


def eventually(holds):
    deadline = time.monotonic() + LIMIT_S
    while not (result := holds()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def loader(dataset, **options):
    """Loaders from here draw the same seeds."""
    options.setdefault("batch_size", 4)
    return headrace.DataLoader(dataset, generator=torch.Generator().manual_seed(7), **options)


def plain(batches):
    """Gives what == can compare, without the processes' ids."""
    def convert(value):
        if isinstance(value, dict):
            return {key: convert(part) for key, part in value.items() if key != "pid"}
        if isinstance(value, (list, tuple)):
            return [convert(part) for part in value]
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    return [convert(batch) for batch in batches]


class Command:
    def __init__(self, folder, factory, flags, prepare):
        self._out, self._errors = (pathlib.Path(tempfile.mkdtemp(dir=folder), "text") for _ in range(2))
        self._out.touch()
        self._errors.touch()
        self.process = multiprocessing.Process(target=self._main, args=(factory, flags, prepare))
        self.process.start()

    def _main(self, factory, flags, prepare):
        sys.stdout, sys.stderr = self._out.open("a", buffering=1), self._errors.open("a", buffering=1)
        sys.modules["served"] = types.ModuleType("served")
        sys.modules["served"].make = factory
        sys.argv = ["headrace", "worker", factory if isinstance(factory, str) else "served:make", *flags]
        prepare()
        sys.exit(command.main())

    @property
    def addresses(self):
        """It waits until the command listens."""
        eventually(lambda: self._out.read_text().endswith("\n") or not self.process.is_alive())
        assert self._out.read_text(), self.errors()
        return json.loads(self._out.read_text().partition("workers=")[2])

    def errors(self):
        return self._errors.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children()

    def send(self, number=signal.SIGTERM):
        os.kill(self.process.pid, number)

    def wait(self):
        eventually(lambda: not self.process.is_alive())
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


class RemoteCase(unittest.TestCase):
    def setUp(self):
        # The watchdog of faulthandler would deadlock a forked child's exit.
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(3 * LIMIT_S)
        self.addCleanup(signal.alarm, 0)
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        warnings.filterwarnings("ignore", "This DataLoader will create")
        warnings.filterwarnings("ignore", "Shards has saved no position")
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.addCleanup(folder.cleanup)
        self.folder = pathlib.Path(folder.name)

    def start(self, factory, *flags, prepare=lambda: None):
        """The factory is an object, or its name on the command line."""
        started = Command(self.folder, factory, [str(flag) for flag in flags], prepare)
        self.addCleanup(started.kill)
        return started

    def key_file(self, letter):
        path = self.folder / f"{letter}.key"
        path.write_text(letter * 32)
        return path
