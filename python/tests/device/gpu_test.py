"""`pin_memory` and `device` on a real GPU."""

import unittest

import torch

import headrace
from headrace import _device

BATCHES = 60
# A kernel spins for this many cycles, so that the copies behind it are still queued when batches are dropped.
DELAY = 20_000_000


class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        return {"image": torch.full((1 << 18,), index, dtype=torch.int32), "label": index}


def make_loader(**options):
    return headrace.DataLoader(Numbered(), batch_size=2, num_workers=2, multiprocessing_context="fork",
                               **options)


@unittest.skipUnless(torch.cuda.is_available(), "torch finds no CUDA device")
class GpuTest(unittest.TestCase):
    def check(self, images):
        torch.cuda.synchronize()
        self.assertEqual(len(images), BATCHES)
        for index, rows in enumerate(torch.cat(images).cpu()):
            self.assertTrue(bool((rows == index).all()), f"sample {index} is wrong")

    def test_batches_are_pinned_where_they_lie(self):
        if not _device.Placement(True, None, "").pins_in_place:
            self.skipTest("pinning in place needs a module built with CUDA, and a driver for CUDA 12.5")
        loader = make_loader(pin_memory=True)
        for batch in loader:
            self.assertTrue(batch["image"].is_pinned() and batch["label"].is_pinned())
            # PyTorch's own pinned copy would be resizable.
            self.assertFalse(batch["image"].untyped_storage().resizable())
        self.assertTrue(all(worker.bytes_lent == worker.bytes for worker in loader.stats().workers))

    def test_a_dropped_batch_is_not_reused_under_a_copy_on_any_stream(self):
        stream = torch.cuda.Stream()
        images = []
        for batch in make_loader(pin_memory=True):
            self.assertTrue(batch["image"].is_pinned())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY)
                images.append(batch["image"].cuda(non_blocking=True))
        self.check(images)

    def test_device_delivers_in_order_with_the_current_stream(self):
        for pin_memory in False, True:
            images = []
            with self.subTest(pin_memory=pin_memory), torch.cuda.stream(torch.cuda.Stream()):
                for batch in make_loader(pin_memory=pin_memory, device=0):
                    self.assertTrue(batch["label"].is_cuda)
                    torch.cuda._sleep(DELAY)
                    images.append(batch["image"].clone())
                self.check(images)

    def test_a_batch_may_be_dropped_while_a_graph_is_captured(self):
        counter = torch.zeros(1, device="cuda")
        batches = iter(make_loader(pin_memory=True))
        for _ in range(10):
            batch = next(batches)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                del batch["image"]
                counter += 1
            graph.replay()
        self.assertEqual(counter.item(), 10)
