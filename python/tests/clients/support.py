"""What the clients' tests share. Import it first: it keeps the libraries off the network."""
import faulthandler
import gc
import multiprocessing
import os
import tempfile
import traceback
import unittest
import warnings
from pathlib import Path

import torch

LIMIT_S = 120

_home = tempfile.TemporaryDirectory()
os.environ.update(HF_HOME=_home.name, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1",
                  HF_HUB_DISABLE_TELEMETRY="1",
                  HF_DATASETS_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false",
                  GLOO_SOCKET_IFNAME="lo",
                  CUDA_VISIBLE_DEVICES="")
# These libraries take many seconds to import, which a forked worker or rank is spared.
multiprocessing.set_start_method("fork", force=True)
torch.set_num_threads(1)


def on_headrace():
    """Says whether this is a worker, and headrace's code is among the callers."""
    if torch.utils.data.get_worker_info() is None:
        return False
    return any(frame.f_globals.get("__package__") == "headrace" for frame, _ in traceback.walk_stack(None))


def marking_collate(samples):
    return torch.utils.data.default_collate(samples), on_headrace()


class Samples(torch.utils.data.Dataset):
    """Each sample has its index, a random draw, and whether one of headrace's workers made it."""

    def __init__(self, size=24):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(1), "on_headrace": on_headrace()}


class StreamOfSamples(torch.utils.data.IterableDataset):
    def __init__(self, size=24):
        self.samples = Samples(size)
        self.position = 0

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        indices = range(len(self.samples))[info.id::info.num_workers] if info else range(len(self.samples))
        for index in indices[self.position:]:
            self.position += 1
            yield self.samples[index]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def as_lists(batch):
    return {name: tensor.flatten().tolist() for name, tensor in batch.items()}


def column(batches, name):
    return [value for batch in batches for value in batch[name]]


class ClientCase(unittest.TestCase):
    def setUp(self):
        faulthandler.dump_traceback_later(3 * LIMIT_S, exit=True)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)
        # Each test ends with a collection, which would otherwise walk all of the libraries.
        gc.freeze()
        self.addCleanup(gc.collect)
        caught = warnings.catch_warnings()
        caught.__enter__()
        self.addCleanup(caught.__exit__)
        warnings.simplefilter("ignore")
        # This is how the loader says that a stream came out differently.
        warnings.filterwarnings("error", ".*differs", RuntimeWarning)
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        torch.manual_seed(0)

    def assert_on_headrace(self, batches, expected=True):
        self.assertEqual(set(column(batches, "on_headrace")), {expected})

    def in_processes(self, main, count=1):
        """Gives `main(rank)` from each of `count` forked processes. Several form a gloo group."""
        place = Path(tempfile.mkdtemp(dir=self.directory))

        def run(rank):
            if count > 1:
                # Torch's TCP store listens on every interface, so a file stands in. The port is unused.
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count),
                                  OMP_NUM_THREADS="1",
                                  LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
                torch.distributed.init_process_group("gloo", f"file://{place}/store", rank=rank,
                                                     world_size=count)
            torch.save(main(rank), place / str(rank))

        processes = [multiprocessing.Process(target=run, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
            self.addCleanup(process.kill)
        for process in processes:
            process.join(LIMIT_S)
            self.assertEqual(process.exitcode, 0)
        return [torch.load(place / str(rank), weights_only=False) for rank in range(count)]
