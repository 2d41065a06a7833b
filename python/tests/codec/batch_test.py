"""Sends values through a real worker and loader, and checks who owns their memory afterwards."""
import atexit
import ctypes
import io
import os
import pickle
import subprocess
import sys
import threading
import unittest
import warnings
from unittest import mock

import numpy as np
import torch

import headrace_feed
import values
from headrace import _native
from headrace._codec import Decoder, dumps, encode, stacking_collate

LARGE = 1 << 18


class Link:
    """A loader, and its worker on a thread of this process."""

    def __init__(self, local=True):
        shared = {"dataset": "codec", "secret": "a secret for this test", "key_file": None, "local": local}
        self._worker = _native.RequestWorker("127.0.0.1:0", trust_network=False, **shared)
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()
        self._loader = _native.RequestLoader(prefetch=1, in_order=True, pinned=False, pool_bytes=0, **shared)
        self._loader.add_worker(self._worker.address(), None)
        self._loader.open_epoch(0)
        self.decoder = Decoder(trusted=True)

    def _serve(self):
        while self._worker.run(lambda arguments, out: self._make(out), 1.0):
            pass

    def fetch(self, make):
        self._make = make
        return take(self._loader)

    def send(self, value):
        return self.decoder.decode(self.fetch(lambda out: encode(value, out)))

    def close(self):
        self.decoder.close()
        self._loader.close()
        self._worker.stop()
        self._thread.join()


def take(loader):
    loader.request(b"", None)
    if not loader.wait(120):
        raise TimeoutError("no batch came")
    return loader.take()[1]


def filled(number):
    return torch.full((LARGE,), number, dtype=torch.uint8)


def byte_at(address):
    """Reads the middle of a large tensor that has died, while its batch lives. Discarded pages read as 0."""
    return ctypes.c_uint8.from_address(address + LARGE // 2).value


class BatchTest(values.Comparing):
    def setUp(self):
        self.link = Link()
        self.addCleanup(self.link.close)

    def test_every_kind_of_value(self):
        for name, value in {**values.harmless(), **values.needing_trust()}.items():
            with self.subTest(name):
                self.assert_same(values.quietly(lambda: self.link.send(value)), value)

    def test_a_worker_that_does_not_lend(self):
        link = Link(local=False)
        self.addCleanup(link.close)
        value = values.harmless()
        batch = link.fetch(lambda out: encode(value, out))
        self.assert_same(values.quietly(lambda: Decoder(trusted=False).decode(batch)), value)

    def test_samples_are_stacked_at_every_size(self):
        for shape in ((3,), (1 << 14,), (3, 501, 503)):
            samples = [torch.randint(0, 255, shape, dtype=torch.uint8) for _ in range(5)]
            self.assert_same(self.link.send(stacking_collate(samples)), torch.stack(samples))

    def test_large_tensors_are_views_and_small_ones_are_not(self):
        first, small, inner = self.link.send([filled(1), torch.ones(3), values.Sample(filled(2).numpy())])
        self.assertEqual(inner.image.ctypes.data - first.data_ptr(), LARGE)
        self.assertEqual(small.untyped_storage().nbytes(), 12)
        self.assertFalse(0 < first.data_ptr() - small.data_ptr() < 4096)
        self.assertEqual((first.data_ptr() % 64, small.data_ptr() % 64), (0, 0))
        self.assertTrue(self.link.send(np.ones(3)).flags.owndata)

    def test_kept_batches_never_change(self):
        sent = [{"image": filled(n), "array": filled(n).numpy(), "label": torch.tensor(n)} for n in range(40)]
        kept = [self.link.send(batch) for batch in sent]
        self.link.close()
        self.assert_same(kept, sent)

    def test_tensors_are_ordinary(self):
        for size in (4, LARGE):
            tensor, sibling = self.link.send([torch.ones(size), torch.ones(size)])
            tensor.mul_(3).numpy()[0] = 5
            expected = torch.full((size,), 3.0)
            expected[0] = 5
            self.assert_same([tensor, sibling], [expected, torch.ones(size)])
            self.assert_same(pickle.loads(pickle.dumps(tensor)), expected)
            file = io.BytesIO()
            torch.save(tensor, file)
            self.assertLess(file.tell(), 4 * size + 4096)
            self.assert_same(torch.load(io.BytesIO(file.getvalue())), expected)
            self.assert_same(tensor.share_memory_(), expected)
            (sibling.requires_grad_() * 2).sum().backward()
            self.assert_same(sibling.grad, torch.full((size,), 2.0))

    def test_a_dead_sibling_is_discarded_at_the_second_decode(self):
        for make in (filled, lambda number: filled(number).numpy()):
            image, mask = self.link.send([make(1), make(2)])
            address = torch.as_tensor(image).data_ptr()
            holder = [image]
            del image
            dropper = threading.Thread(target=holder.clear)
            dropper.start()
            dropper.join()
            self.link.send(None)
            self.assertEqual(byte_at(address), 1)
            self.link.send(None)
            self.assertEqual(byte_at(address), 0)
            self.assert_same(mask, make(2))

    def test_dead_siblings_are_discarded_at_once_after_close(self):
        before, after, mask = self.link.send([filled(1), filled(2), filled(3)])
        addresses = before.data_ptr(), after.data_ptr()
        del before
        self.link.decoder.close()
        self.assertEqual([byte_at(address) for address in addresses], [0, 2])
        del after
        self.assertEqual([byte_at(address) for address in addresses], [0, 0])
        self.assert_same(mask, filled(3))

    def test_a_kept_tensor_does_not_hold_the_bytes_of_small_ones(self):
        _, mask = self.link.send([b"\7" * LARGE, filled(2)])
        address = mask.data_ptr() - LARGE
        self.assertEqual(byte_at(address), 7)
        for _ in range(8):
            self.link.send(None)
        self.assertEqual(byte_at(address), 0)
        self.assert_same(mask, filled(2))

    def test_a_forked_child_discards_nothing(self):
        batch = self.link.send([filled(1), filled(2)])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            self.link.decoder.close()
            batch.pop()
            os._exit(0)
        self.assertEqual(os.waitpid(child, 0)[1], 0)
        self.assert_same(batch, [filled(1), filled(2)])

    def test_a_value_that_cannot_be_pickled_leaves_the_batch_empty(self):
        def make(out):
            try:
                encode([filled(1), threading.Lock()], out)
            except TypeError as error:
                encode(str(error), out)

        self.assertIn("lock", self.link.decoder.decode(self.link.fetch(make)))

    def test_neither_end_can_be_used_twice(self):
        kept = []
        batch = self.link.fetch(lambda out: (kept.append(out), encode(1, out)))
        self.assertEqual(self.link.decoder.decode(batch), 1)
        self.assertRaisesRegex(headrace_feed.Error, "moved from", self.link.decoder.decode, batch)
        self.assertRaisesRegex(headrace_feed.Error, "only inside its callback", encode, 1, kept[0])

    def test_views_may_live_until_exit(self):
        subprocess.run([sys.executable, "-c", "import batch_test; batch_test.keep_views_until_exit()"],
                       env=values.child_environment(), check=True, timeout=300)


class FaultyWorkerTest(unittest.TestCase):
    def test_tensors_that_do_not_match_the_head_are_refused(self):
        inline = dumps(np.zeros(100, np.uint8))
        # The byte that gives the part's place comes before its rank, its one axis and its bytes.
        head = inline[:-118] + b"\1" + inline[-117:-100]
        cases = [("batch is empty", []), ("not written by headrace", [bytes(64)]), ("is missing", [head]),
                 ("do not fit its shape", [head, bytes(99)]), ("too many", [head, bytes(100), bytes(1)])]

        def make(batch, writer):
            for number, data in enumerate(cases[batch.index][1]):
                writer.add(str(number), np.frombuffer(data, np.uint8))

        # Only headrace_feed writes raw tensors, and its own workers refuse requests.
        native = _native.Worker(b"127.0.0.1:0", b"codec", 1, LARGE, False, None, True)
        with mock.patch.object(_native, "Worker", return_value=native):
            worker = headrace_feed.Worker(batches=1)
        thread = threading.Thread(target=worker.run, args=(make,))
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(worker.stop)
        loader = _native.RequestLoader(dataset="codec", secret=None, key_file=None, local=False, prefetch=1,
                                       in_order=True, pinned=False, pool_bytes=0)
        self.addCleanup(loader.close)
        loader.add_worker(worker.address, None)
        loader.open_epoch(0)
        for words, _ in cases:
            with self.subTest(words), self.assertRaisesRegex(headrace_feed.Error, words):
                Decoder(trusted=False).decode(take(loader))


def keep_views_until_exit():
    link = Link()
    batch = link.send([filled(1), filled(2).numpy()])
    link.close()
    batch.append(batch)
    atexit.register(lambda: os._exit(1) if batch[0][-1] != 1 or batch[1][-1] != 2 else None)
    sys.kept_batch = batch
