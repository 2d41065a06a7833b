"""What the loader's tests share: datasets, and a case that compares headrace's loader with torch's."""
import faulthandler
import gc
import io
import itertools
import logging
import multiprocessing
import os
import random
import signal
import time
import traceback
import unittest
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy
import torch
from torch.utils.data import DataLoader as StockLoader
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from headrace import DataLoader

LIMIT_S = 60

# A forked worker need not import torch again, and shares the tests' counters.
multiprocessing.set_start_method("fork", force=True)
torch.set_num_threads(1)
logging.getLogger("headrace").addHandler(logging.NullHandler())
# Each test ends with a collection, which would otherwise walk all of torch.
gc.freeze()


def seed_all(seed):
    torch.manual_seed(seed)
    numpy.random.seed(seed)
    random.seed(seed)


def draws():
    """One number from each global generator."""
    return torch.rand(()).item(), numpy.random.random(), random.random()


def plain(value):
    """A form of a batch that `==` compares in full, types included."""
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, Mapping):
        return type(value).__name__, [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [plain(item) for item in value]
    return type(value).__name__, value


def take(batches, count=None):
    return [plain(batch) for batch in itertools.islice(batches, count)]


def epochs(loader, count=2):
    return [take(loader) for _ in range(count)]


def outcomes(batches, limit=100):
    """Each batch, or the type of the exception in its place, up to the first StopIteration."""
    iterator = iter(batches)
    seen = []
    for _ in range(limit):
        try:
            seen.append(plain(next(iterator)))
        except Exception as error:
            # Its frames would hold torch's iterator in a cycle, which takes 5 s for each worker to collect.
            traceback.clear_frames(error.__traceback__)
            if isinstance(error, StopIteration):
                break
            seen.append(type(error))
    return seen


def saved(state):
    """The state after a trip through a checkpoint, read as torch reads one by default."""
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def counters(count):
    """Integers that are shared with forked workers. They have no lock, which a killed worker could keep."""
    return multiprocessing.RawArray("q", count)


def counting(reads):
    def visit(sample):
        reads[sample] += 1

    return visit


def worker_pids():
    return sorted(child.pid for child in multiprocessing.active_children())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    # A signal that comes just before a sleep begins is handled only when that ends.
    for _ in range(100 * LIMIT_S):
        time.sleep(0.1)


class Fault:
    """Runs `action` in a worker that reaches one of `samples`, the first `times` times for each."""

    def __init__(self, action, *samples, times=1):
        self.action = action
        self.samples = samples
        self.times = times
        self.pids = counters(len(samples))
        self.counts = counters(len(samples))

    def __call__(self, sample):
        if sample not in self.samples or get_worker_info() is None:
            return
        place = self.samples.index(sample)
        if self.counts[place] < self.times:
            self.counts[place] += 1
            self.pids[place] = os.getpid()
            self.action()


class Numbers(Dataset):
    """Sample n is n. `visit` is called with each sample that is read."""

    def __init__(self, size=22, visit=None):
        self.size = size
        self.visit = visit

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.visit:
            self.visit(index)
        return index


class Augmented(Numbers):
    def __getitem__(self, index):
        return super().__getitem__(index), *draws()


class Stream(IterableDataset):
    """Worker w gives `sizes[w]` samples, numbered from 100 w, each with random draws. It has no state."""

    def __init__(self, *sizes, visit=None):
        self.sizes = sizes
        self.visit = visit

    def numbers(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return range(100 * worker, 100 * worker + self.sizes[worker])

    def sample(self, number):
        if self.visit:
            self.visit(number)
        return number, *draws()

    def __iter__(self):
        return map(self.sample, self.numbers())


class StatefulStream(Stream):
    """The dataset holds the position, and rewinds it at the end."""

    position = 0

    def __iter__(self):
        for number in self.numbers()[self.position:]:
            sample = self.sample(number)
            self.position += 1
            yield sample
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Cursor:
    """An iterator with state, over `convert` of each of `items`."""

    def __init__(self, items, convert):
        self.items = items
        self.convert = convert
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.items):
            raise StopIteration
        self.position += 1
        return self.convert(self.items[self.position - 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StreamWithStatefulIterator(Stream):
    def __iter__(self):
        return Cursor(self.numbers(), self.sample)


class RewindsWhenRead(IterableDataset):
    """Between epochs, its state is where the last one ended. It serves as a sampler too."""

    position = loaded = 0

    def __iter__(self):
        self.position, self.loaded = self.loaded, 0
        while self.position < 22:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.loaded = state["position"]


class LoaderCase(unittest.TestCase):
    def setUp(self):
        # A hang ends the run with every thread's stack, even if the GIL is held.
        faulthandler.dump_traceback_later(3 * LIMIT_S, exit=True)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)
        self.addCleanup(self.assert_no_worker_is_left)
        caught = warnings.catch_warnings()
        caught.__enter__()
        self.addCleanup(caught.__exit__)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        # This is how the loader says that a stream came out differently.
        warnings.filterwarnings("error", ".*differs", RuntimeWarning)
        seed_all(0)

    def assert_no_worker_is_left(self):
        gc.collect()
        try:
            self.eventually(lambda: not worker_pids(), "workers outlived their loader", LIMIT_S / 3)
        finally:
            for child in multiprocessing.active_children():
                child.kill()
                child.join()

    def eventually(self, holds, complaint=None, limit_s=LIMIT_S):
        deadline = time.monotonic() + limit_s
        while not holds():
            self.assertLess(time.monotonic(), deadline, complaint)
            time.sleep(0.005)

    def assert_like_stock(self, scenario):
        """`scenario(loader_class)` gives the same for both loaders, and draws the same in the trainer."""
        results = []
        for loader_class in (StockLoader, DataLoader):
            seed_all(1)
            results.append((scenario(loader_class), draws()))
        (expected, expected_draws), (actual, actual_draws) = results
        self.assertEqual(actual, expected)
        self.assertEqual(actual_draws, expected_draws,
                         "the trainer's generators are not as torch leaves them")
        return actual

    def assert_loads_like_stock(self, dataset, use=epochs, num_workers=(0, 2), **options):
        for count in num_workers:
            with self.subTest(num_workers=count, **options):
                self.assert_like_stock(lambda loader: use(loader(dataset, num_workers=count, **options)))


class StateCase(LoaderCase):
    """A run that was never interrupted is the reference."""

    def setUp(self):
        super().setUp()
        warnings.filterwarnings("ignore", ".*has saved no position")

    def assert_resumes(self, make, steps, make_again=None, later_epochs=1):
        """Saves after `steps` of the second epoch. The state alone must give the rest of that epoch.

        Later epochs draw from torch's global generator, which a trainer saves and restores by itself.
        """
        seed_all(1)
        loader = make()
        take(loader)
        iterator = iter(loader)
        take(iterator, steps)
        state = saved(loader.state_dict())
        generator = torch.get_rng_state()
        expected = [take(iterator), *epochs(loader, later_epochs)]

        seed_all(2)
        resumed = (make_again or make)()
        resumed.load_state_dict(state)
        if later_epochs:
            torch.set_rng_state(generator)
        self.assertEqual(epochs(resumed, 1 + later_epochs), expected)

    def assert_resumes_repeatedly(self, make, stretches):
        """Reads one epoch in stretches of so many steps, each by a new loader from the last one's state."""
        seed_all(1)
        expected = take(make())
        seed_all(1)
        seen, state = [], {}
        for steps in stretches:
            loader = make()
            loader.load_state_dict(state)
            seen += take(loader, steps)
            state = saved(loader.state_dict())
        self.assertEqual(seen, expected)
