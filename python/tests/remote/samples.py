"""The datasets that the trainers and the workers of these tests build."""
import os
import random
import threading
import time

import numpy
import torch
from torch.utils import data


class Augmented(data.Dataset):
    """Its samples draw from all three generators, and end with their process's id."""

    def __init__(self, length=96, scale=1.0, width=16):
        self.length, self.scale, self.width = length, scale, width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = torch.rand(self.width) * self.scale + numpy.random.rand() + random.random()
        return {"index": index, "image": image, "name": f"sample {index}", "pid": os.getpid()}


class Gated(Augmented):
    """From sample 32 on, it notes each read in the folder, and waits there until the file "open" exists."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __getitem__(self, index):
        if index >= 32:
            (self.folder / f"read-{index}-{os.getpid()}").touch()
            while not (self.folder / "open").exists():
                time.sleep(0.005)
        return super().__getitem__(index)


class Harmless:
    def __init__(self, number):
        self.number = number


class Unusual(data.Dataset):
    """It takes a Harmless as an index too."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if isinstance(index, Harmless):
            return index.number
        if index == 1:
            raise FileNotFoundError("no sample 1")
        if index == 3:
            os._exit(9)
        if index == 4:
            threading.Event().wait()
        return Harmless(2) if index == 2 else index


class Shards(data.IterableDataset):
    """It needs `choose_shard`, and depends on the worker's info and generators at every step."""

    shard = None

    def __iter__(self):
        for index in range(self.shard, 120, data.get_worker_info().num_workers):
            yield index, data.get_worker_info().id, torch.rand(2), random.random(), numpy.random.rand()


class LockedShards(Shards):
    def __init__(self):
        self.lock = threading.Lock()


class CountsPasses(data.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(10 * self.passes, 10 * self.passes + 4))


def choose_shard(worker_id):
    data.get_worker_info().dataset.shard = worker_id


def sum_images(samples):
    return sum(sample["image"] for sample in samples)
