"""Hugging Face datasets, torchvision and webdataset, against torch's loader."""
import itertools
import json
import multiprocessing
import os
import signal

from support import ClientCase, marking_collate, on_headrace

import datasets
import numpy
import torch
import webdataset
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from headrace import DataLoader


def picture(number):
    return Image.fromarray(numpy.random.default_rng(number).integers(0, 256, (24, 32, 3), numpy.uint8))


def plain(value):
    """A form of a batch that `==` compares in full, types included."""
    if isinstance(value, (torch.Tensor, numpy.ndarray)):
        return type(value), value.dtype, value.tolist(), getattr(value, "__dict__", None)
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [plain(item) for item in value]
    return value


def marking_list(samples):
    return samples, on_headrace()


class DatasetCase(ClientCase):
    def loader(self, dataset, loader_class=DataLoader, **options):
        torch.manual_seed(1)
        return loader_class(dataset,
                            **{"batch_size": 4, "num_workers": 2, "collate_fn": marking_collate, **options})

    def take(self, batches, count=None, on_headrace=True):
        taken = list(itertools.islice(batches, count))
        self.assertEqual({mark for _, mark in taken}, {on_headrace})
        return [plain(batch) for batch, _ in taken]

    def assert_like_stock(self, dataset, **options):
        expected = self.take(self.loader(dataset, torch.utils.data.DataLoader, **options), on_headrace=False)
        self.assertEqual(self.take(self.loader(dataset, **options)), expected)

    def assert_survives_its_workers(self, dataset, **options):
        expected = self.take(self.loader(dataset, **options))
        iterator = iter(self.loader(dataset, prefetch_factor=1, **options))
        seen = self.take(iterator, 3)
        workers = multiprocessing.active_children()
        self.assertEqual(len(workers), 2)
        for worker in workers:
            os.kill(worker.pid, signal.SIGKILL)
        self.assertEqual(seen + self.take(iterator), expected)

    def assert_resumes(self, dataset, **options):
        loader = self.loader(dataset, **options)
        iterator = iter(loader)
        self.take(iterator, 3)
        torch.save(loader.state_dict(), self.directory / "state")
        expected = self.take(iterator)
        resumed = self.loader(dataset, **options)
        resumed.load_state_dict(torch.load(self.directory / "state", weights_only=True))
        self.assertEqual(self.take(resumed), expected)
        return resumed


class HuggingFace(DatasetCase):
    rows = [{"text": f"row {number}", "tokens": [number, number + 1], "label": number % 3}
            for number in range(48)]

    def stream(self):
        files = [self.directory / f"{shard}.jsonl" for shard in range(4)]
        for shard, file in enumerate(files):
            file.write_text("".join(json.dumps(row) + "\n" for row in self.rows[shard::4]))
        return datasets.IterableDataset.from_generator(
            lambda files: (json.loads(line) for file in files for line in file.read_text().splitlines()),
            gen_kwargs={"files": files})

    def test_a_map_style_dataset(self):
        datasets.Dataset.from_list(self.rows).save_to_disk(self.directory / "rows")
        dataset = datasets.load_from_disk(self.directory / "rows")
        for form in (None, "torch", "numpy"):
            with self.subTest(form):
                self.assert_like_stock(dataset.with_format(form), shuffle=True)
        self.assert_resumes(dataset, shuffle=True)

    def test_a_stream(self):
        self.assert_like_stock(self.stream().shuffle(seed=3, buffer_size=5).with_format("torch"))

    def test_set_epoch_reaches_persistent_workers(self):
        def run(loader_class):
            loader = self.loader(self.stream().shuffle(seed=3, buffer_size=5), loader_class,
                                 persistent_workers=True)
            return [loader.dataset.set_epoch(epoch) or self.take(loader, None, loader_class is DataLoader)
                    for epoch in range(2)]

        first, second = run(DataLoader)
        self.assertNotEqual(first, second)
        self.assertEqual([first, second], run(torch.utils.data.DataLoader))

    def test_a_stream_resumes_from_its_state(self):
        self.assert_resumes(self.stream().map(lambda row: {"length": len(row["text"])}))

    def test_persistent_workers_give_a_whole_epoch_after_resuming(self):
        self.assertEqual(len(self.take(self.assert_resumes(self.stream(), persistent_workers=True))), 12)

    def test_a_stream_survives_its_workers(self):
        self.assert_survives_its_workers(self.stream())

    def test_later_epochs_are_whole_after_a_persistent_worker_was_killed(self):
        loader = self.loader(self.stream(), persistent_workers=True, prefetch_factor=1)
        iterator = iter(loader)
        first = self.take(iterator, 3)
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        first += self.take(iterator)
        self.assertEqual(len(first), 12)
        self.assertEqual([self.take(loader), self.take(loader)], [first, first])

    def test_a_shuffled_stream_survives_its_workers(self):
        """Its state leaves out the samples in its shuffle buffer, so restoring it would lose them."""
        self.assert_survives_its_workers(self.stream().shuffle(seed=3, buffer_size=5))


class Torchvision(DatasetCase):
    def folder(self, *transforms):
        for number in range(32):
            (self.directory / str(number % 3)).mkdir(exist_ok=True)
            picture(number).save(self.directory / str(number % 3) / f"{number}.jpg")
        return ImageFolder(self.directory, v2.Compose(transforms) if transforms else None)

    def test_an_image_folder(self):
        self.assert_like_stock(self.folder(v2.ToImage(), v2.Resize(8), v2.ToDtype(torch.float32, scale=True)),
                               shuffle=True)
        self.assert_like_stock(self.folder(), collate_fn=marking_list)

    def test_random_transforms_do_not_depend_on_the_workers(self):
        dataset = self.folder(v2.ToImage(), v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(),
                              v2.ColorJitter(0.4), v2.ToDtype(torch.float32))
        mix = v2.MixUp(num_classes=3)

        def collate(samples):
            return mix(*torch.utils.data.default_collate(samples)), on_headrace()

        expected = self.take(self.loader(dataset, shuffle=True, num_workers=0, collate_fn=collate),
                             on_headrace=False)
        self.assertEqual(self.take(self.loader(dataset, shuffle=True, collate_fn=collate)), expected)
        self.assert_survives_its_workers(dataset, shuffle=True, collate_fn=collate)

    def test_tv_tensors_keep_their_class_and_their_attributes(self):
        samples = [{"image": tv_tensors.Image(picture(number)),
                    "mask": tv_tensors.Mask(torch.eye(4) * number),
                    "boxes": tv_tensors.BoundingBoxes([[0, 0, 5, number]], format="XYWH",
                                                      canvas_size=(24, 32))}
                   for number in range(8)]
        self.assert_like_stock(samples, collate_fn=marking_list)
        self.assert_like_stock(samples)


class WebDataset(DatasetCase):
    def shards(self):
        paths = [str(self.directory / f"{shard}.tar") for shard in range(4)]
        for shard, path in enumerate(paths):
            with webdataset.TarWriter(path) as writer:
                for number in range(shard, 48, 4):
                    writer.write({"__key__": f"{number:03}", "png": picture(number), "cls": number})
        return webdataset.WebDataset(paths, shardshuffle=False)

    def test_samples_and_batches_that_it_makes_itself(self):
        self.assert_like_stock(self.shards().decode("torchrgb"))
        self.assert_like_stock(self.shards().decode("rgb8").to_tuple("png", "cls", "__key__").batched(5),
                               batch_size=None, collate_fn=marking_list)

    def test_it_is_replayed_for_a_new_worker_and_to_resume(self):
        dataset = self.shards().compose(webdataset.detshuffle(6, initial=3, seed=1)).decode("torchrgb")
        self.assert_survives_its_workers(dataset)
        self.assert_resumes(dataset)

    def test_a_shuffle_that_is_seeded_by_the_clock_cannot_be_replayed(self):
        iterator = iter(self.loader(self.shards().shuffle(20, initial=20).decode("torchrgb"),
                                    prefetch_factor=1))
        self.take(iterator, 6)
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
        with self.assertRaisesRegex(RuntimeWarning, "differs"):
            self.take(iterator)
