"""Workers whose dataset differs are refused, and those of the same dataset are not."""
import multiprocessing
import os
import random
import socket
import time
from unittest import mock

import headrace_feed
import numpy
import torch
from headrace import _identity, _outline, _protocol, _seeding
from headrace._recipe import Recipe
from samples import Augmented, Gated, Shards, choose_shard, sum_images
from support import RemoteCase, eventually, loader, plain
from torch.utils import data


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.make(index)


class Lines(data.IterableDataset):
    def __init__(self, lines):
        self.lines = lines

    def __iter__(self):
        return iter(self.lines)


def identity(dataset, collate_fn=data.default_collate, worker_init_fn=None, name=None):
    return _identity.dataset_identity(Recipe(dataset, collate_fn, worker_init_fn), True, name)


class IdentityTest(RemoteCase):
    def test_datasets_that_differ_have_other_identities(self):
        identities = [
            identity(Augmented()), identity(Augmented(97)), identity(Augmented(scale=1.1)),
            identity(Augmented(), sum_images), identity(Augmented(), lambda samples: -sum_images(samples)),
            identity(Augmented(), name="a"), identity(Augmented(), name="b"),
            identity(Augmented(97), name="a"),
            identity(Augmented(), name=2000 * "a"), identity(Augmented(), name=2000 * "a" + "é"),
            identity(Made(lambda index: (index, os.getpid()))),
            identity(Made(lambda index: (-index, os.getpid()))),
            identity(Made(lambda index: (min(index, 98), os.getpid()))),
            identity({"a": 1, "b": 2}), identity({"a": 1, "b": 3}),
            identity(Lines([1, 2])), identity(Lines([1, 3])),
        ]
        self.assertEqual(len(set(identities)), len(identities))
        self.assertLess(max(map(len, identities)), 1024)

    def test_every_kind_of_value_counts(self):
        image = torch.rand(3, 200, 200)
        values = [image, image.flip(2), image * 1.05, image.double(), image.bfloat16(), image[0],
                  1, 2, 1.0, 1.5, 1j, "a", b"a", None, [1], [1, 1], {"a": 1}, {"b": 1},
                  numpy.int32(1), numpy.arange(3), numpy.ones(3),
                  numpy.array(["a", 1], object), numpy.array(["a", 2], object), torch.zeros(0), float("nan"),
                  float("inf"), Lines(1), Lines(2), torch.eye(2).to_sparse()]
        digests = [_outline.digest([[_outline.outline_of(value)]]) for value in values]
        self.assertEqual(len(set(digests)), len(values))

    def test_the_rounding_of_floats_does_not_count(self):
        def digest(sample):
            return _outline.digest([[_outline.outline_of(sample)]])

        generator = torch.Generator().manual_seed(0)
        for size in (1, 10, 1000, 200_000):
            exact = [torch.randn(size, generator=generator), torch.zeros(size), torch.ones(size)]
            rounded = [each.nextafter(torch.randn(size, generator=generator) * 100) for each in exact]
            self.assertEqual(digest(rounded), digest(exact))

    def test_what_cannot_be_repeated_does_not_count(self):
        def build():
            own = random.Random()
            return Made(lambda index: {"index": index, "pid": os.getpid(), "time": time.time(),
                                       "noise": torch.full([3], own.random()),
                                       "list": [0] * own.randrange(9)})

        self.assertEqual(identity(build()), identity(build()))

    def test_the_module_does_not_count(self):
        in_script = type("Augmented", (Augmented,), {"__module__": "__main__"})
        self.assertEqual(identity(in_script()), identity(Augmented()))

    def test_the_caller_is_left_as_it_was(self):
        dataset = Shards()
        before = _seeding.capture()
        self.assertNotIn("raises", identity(dataset, worker_init_fn=choose_shard))
        self.assertIn("samples=raises:TypeError", identity(dataset))
        self.assertEqual((dataset.shard, data.get_worker_info(), _seeding.capture()), (None, None, before))

    def test_an_open_source_is_not_read(self):
        (self.folder / "lines").write_text("a\nb\n")
        with open(self.folder / "lines") as file:
            identity(Lines(file))
            self.assertEqual(file.read(), "a\nb\n")

    def test_a_dataset_that_crashes_is_an_error_that_says_what_to_do(self):
        with self.assertRaisesRegex(RuntimeError, "exit code 9.*dataset_name"):
            identity(Made(lambda index: os._exit(9)))

    def test_samples_are_read_again_only_after_a_change(self):
        dataset = Augmented()
        dataset.parts = {"value": multiprocessing.Value("i"), "tensor": torch.zeros(1000),
                         "inner": [Augmented()]}
        changes = [lambda: None, lambda: setattr(dataset, "scale", 2),
                   lambda: dataset.parts["tensor"].add_(1),
                   lambda: setattr(dataset.parts["inner"][0], "scale", 2),
                   lambda: setattr(dataset.parts["value"], "value", 1)]
        trainer = loader(dataset)
        with mock.patch.object(_identity, "probe", return_value=("", "")) as probe:
            for count, change in enumerate(changes, 1):
                change()
                _identity.loader_identity(trainer, None)
                _identity.loader_identity(trainer, None)
                self.assertEqual(probe.call_count, count)


class RefusalTest(RemoteCase):
    def assert_refused(self, words, dataset, **options):
        with self.assertRaisesRegex(headrace_feed.DatasetMismatchError, words):
            list(loader(dataset, **options))

    def test_a_refusal_says_what_differs(self):
        workers = self.start(Augmented).addresses
        self.assert_refused(r"length \(96 there, 97 here\)", Augmented(97), workers=workers)
        self.assert_refused("its samples.*dataset_name.*--dataset-name", Augmented(scale=2), workers=workers)
        self.assert_refused(r"class \(Augmented there, list here\)", 96 * [0], workers=workers)
        self.assert_refused("collate_fn.*return a DataLoader", Augmented(), collate_fn=sum_images,
                            workers=workers)
        self.assert_refused(r"name \(none there, v2 here\)", Augmented(), dataset_name="v2", workers=workers)
        with mock.patch.object(_protocol, "VERSION", "headrace-dataloader/99"):
            self.assert_refused("dataloader/1, .* headrace-dataloader/99", Augmented(), workers=workers)

    def test_a_name_stands_for_the_samples(self):
        workers = self.start(Augmented, "--dataset-name", 'photos "v2"').addresses
        self.assertEqual(plain(loader(96 * [0], workers=workers, dataset_name='photos "v2"')),
                         plain(loader(Augmented())))

    def test_faulty_workers_beside_a_local_one_are_logged(self):
        closed = socket.socket()
        self.addCleanup(closed.close)
        closed.bind(("127.0.0.1", 0))
        workers = [*self.start(Augmented).addresses, f"127.0.0.1:{closed.getsockname()[1]}",
                   *self.start(Augmented, "--key-file", self.key_file("a")).addresses]
        trainer = loader(Gated(self.folder), num_workers=1, workers=workers, dataset_name="gated")
        with self.assertLogs("headrace") as logs:
            batches = iter(trainer)
            eventually(lambda: sum("yet" not in worker.reason for worker in trainer.stats().workers) == 4)
            (self.folder / "open").touch()
            self.assertEqual(plain(batches), plain(loader(Augmented())))
        self.assertEqual(len(logs.output), 3)
        faults = ("refused: its dataset", "unreachable: .*refused", "refused: .*key_file")
        for address, words in zip(workers, faults):
            self.assertRegex("\n".join(logs.output), f"{address} is {words}")

    def test_a_worker_of_the_feed_is_refused(self):
        with headrace_feed.Worker(batches=4, dataset="photos").start(lambda id, writer: None) as worker:
            self.assert_refused('plain worker of the feed.*"photos".*`headrace worker`', Augmented(),
                                workers=[worker.address], dataset_name="photos")

    def test_a_loader_of_the_feed_is_told_what_it_has_reached(self):
        with headrace_feed.Loader(self.start(Augmented).addresses) as feed:
            with self.assertRaisesRegex(headrace_feed.BatchError, "serves only headrace.DataLoader"):
                next(feed.epoch(0))
