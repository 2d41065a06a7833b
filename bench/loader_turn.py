"""One turn of loader.py: times a DataLoader class on one dataset, and prints a line of JSON.

The loader has two workers, the default collation, and default options but for its fork context. The trainer
reads one word of every cache line of large tensors, and checks the labels.
"""
import argparse
import importlib
import io
import itertools
import json
import time
from typing import Any

import numpy as np
import torch

WORKERS = 2
WARM_UP_S = 0.7


class Vision:
    """Decoded images that cost nothing to fetch: 9.6 MB a batch."""
    batch_size: int | None = 64

    def __init__(self) -> None:
        self.images = torch.randint(0, 255, (512, 3, 224, 224), dtype=torch.uint8)

    def __len__(self) -> int:
        return 1 << 22

    def __getitem__(self, i: int) -> dict[str, Any]:
        return {"image": self.images[i % 512], "label": i, "path": f"photos/{i}.jpg"}


class Features(Vision):
    """Batches that the dataset has formed itself: 200 tensors of 4 KiB."""
    batch_size = None

    def __init__(self) -> None:
        self.rows = torch.randint(0, 1 << 30, (16, 200, 512))

    def __getitem__(self, i: int) -> dict[str, Any]:
        return {"label": i, **{f"f{n}": row.clone() for n, row in enumerate(self.rows[i % 16])}}


class Tokens(Vision):
    """Eight sequences of 128 tokens, with masks: 16 KiB a batch."""
    batch_size = 8

    def __init__(self) -> None:
        self.ids, self.mask = list(torch.randint(0, 50_000, (1024, 128))), torch.ones(128, dtype=torch.int64)

    def __getitem__(self, i: int) -> dict[str, Any]:
        return {"ids": self.ids[i % 1024], "mask": self.mask, "label": i}


class Jpeg(Vision):
    """The usual ImageNet recipe, which is bound by its CPU. It needs Pillow."""
    batch_size = 32

    def __init__(self) -> None:
        from PIL import Image

        self.open, self.files = Image.open, []
        for seed in range(16):
            noise = np.random.default_rng(seed).integers(0, 256, (47, 63, 3), np.uint8)
            file = io.BytesIO()
            Image.fromarray(noise).resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, i: int) -> dict[str, Any]:
        left = int(torch.randint(0, 150, ()))
        crop = self.open(io.BytesIO(self.files[i % 16])).resize((224, 224), 2, (left, 0, left + 340, 340))
        return {"image": torch.from_numpy(np.array(crop)).permute(2, 0, 1).contiguous().float().div_(255),
                "label": i}


class Uneven(Vision):
    """Storage with a tail: one read in 20 waits 300 ms, the rest 10 ms."""
    batch_size = None

    def __init__(self) -> None:
        self.slow = np.random.default_rng(0).random(4096) < 0.05

    def __getitem__(self, i: int) -> dict[str, Any]:
        time.sleep(0.3 if self.slow[i % 4096] else 0.01)
        return {"label": i}


CASES = {case.__name__.lower(): case for case in (Vision, Features, Tokens, Jpeg, Uneven)}


def measure(module: str, dataset: Vision, seconds: float) -> None:
    # The time to the first batch includes the import of the loader's module.
    began = time.perf_counter()
    batches = iter(importlib.import_module(module).DataLoader(
        dataset, batch_size=dataset.batch_size, num_workers=WORKERS, multiprocessing_context="fork"))
    labels = itertools.count(0, dataset.batch_size or 1)

    def run(seconds: float) -> tuple[float, float]:
        count, start, cpu = 0, time.perf_counter(), time.process_time()
        while count == 0 or time.perf_counter() - start < seconds:
            batch = next(batches)
            if int(batch["label"][0] if dataset.batch_size else batch["label"]) != next(labels):
                raise RuntimeError("a batch is out of order")
            if "image" in batch:
                batch["image"].numpy().reshape(-1).view(np.uint64)[::8].sum()
            count += 1
        return count / (time.perf_counter() - start), (time.process_time() - cpu) / count

    run(0)
    first = time.perf_counter() - began
    run(WARM_UP_S)
    rate, cpu = run(seconds)
    # The workers still run, so whoever samples their memory can stop before any of them exits.
    print(json.dumps({"batches_per_s": rate, "trainer_cpu_ms": cpu * 1e3, "first_batch_ms": first * 1e3}),
          flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="the module that has the DataLoader: headrace or torch.utils.data")
    parser.add_argument("case", choices=CASES)
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    measure(arguments.module, CASES[arguments.case](), arguments.seconds)


if __name__ == "__main__":
    main()
