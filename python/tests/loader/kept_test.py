"""Tensors that the trainer keeps or writes to."""
import gc
import os
import re
from pathlib import Path

import torch

from headrace import DataLoader
from support import LIMIT_S, LoaderCase, Numbers, take


class Images(Numbers):
    def __init__(self, size, image_bytes=1 << 16):
        super().__init__(size)
        self.image_bytes = image_bytes

    def __getitem__(self, index):
        return torch.full((self.image_bytes // 4,), index, dtype=torch.int32), index


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Kept(LoaderCase):
    def assert_intact(self, batches, added=0):
        for images, labels in batches:
            self.assertTrue(torch.equal(images, (labels + added).int()[:, None].expand_as(images)))

    def test_any_number_stay_valid_after_their_loader_is_gone(self):
        loader = DataLoader(Images(600), 2, num_workers=2, persistent_workers=True)
        kept = list(loader)
        for images, _ in loader:
            images.zero_()
        del loader
        self.assert_no_worker_is_left()
        self.assertEqual(torch.cat([labels for _, labels in kept]).tolist(), list(range(600)))
        self.assert_intact(kept)

    def test_they_cost_no_descriptor_each(self):
        iterator = iter(DataLoader(Images(1001), num_workers=2))
        kept = [next(iterator) for _ in range(100)]
        before = descriptors()
        kept += [next(iterator) for _ in range(900)]
        self.assertLess(descriptors() - before, 30)

    def test_epochs_leak_no_descriptor_and_no_thread(self):
        loader = DataLoader(Images(4), num_workers=2)

        def resources():
            gc.collect()
            return descriptors() + len(os.listdir("/proc/self/task"))

        kept = list(loader)
        before = resources()
        for _ in range(8):
            kept += loader
        self.eventually(lambda: resources() < before + 8, limit_s=LIMIT_S / 6)

    def test_a_label_does_not_hold_its_images(self):
        iterator = iter(DataLoader(Images(401, 1 << 20), 2, num_workers=2, prefetch_factor=2))
        before = resident_bytes()
        labels = []
        for _ in range(200):
            images, label = next(iterator)
            # Only pages that were touched count as resident.
            self.assertEqual(images[:, ::1024].max(), label[-1])
            labels.append(label)
        self.assertLess(resident_bytes() - before, 100 << 20)
        self.assertEqual(torch.cat(labels).tolist(), list(range(400)))

    def test_they_are_writable_and_a_write_changes_no_other(self):
        kept = []
        for images, labels in DataLoader(Images(60), 2, num_workers=2):
            kept.append((images.add_(7), labels))
        self.assert_intact(kept, added=7)

    def test_a_view_keeps_its_memory(self):
        views = [images[1, -3:].numpy() for images, _ in DataLoader(Images(60), 2, num_workers=2)]
        self.assertEqual([view.tolist() for view in views], [[index] * 3 for index in range(1, 60, 2)])

    def test_they_can_be_the_dataset_of_another_loader(self):
        kept = list(DataLoader(Images(8), 2, num_workers=2))
        self.assert_intact(DataLoader(kept, None, num_workers=2))
        self.assert_intact(kept)

    def test_pool_bytes_is_a_cap_that_names_itself(self):
        loader = DataLoader(Images(64, 1 << 20), num_workers=1, pool_bytes=8 << 20)
        self.assertEqual(sum(1 for _ in loader), 64)
        with self.assertRaisesRegex(Exception, "pool_bytes"):
            list(loader)

    def test_pin_memory_changes_no_batch(self):
        self.assert_loads_like_stock(Images(4, 16), take, batch_size=2, pin_memory=True)
