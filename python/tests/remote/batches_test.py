"""Remote workers give the batches that local ones would."""
import itertools
import pathlib
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import headrace_feed
import torch
from headrace import _protocol, _remote_maker, _seeding
from headrace._recipe import Recipe
from samples import (Augmented, CountsPasses, Gated, Harmless, LockedShards, Shards, Unusual, choose_shard,
                     sum_images)
from support import LIMIT_S, RemoteCase, eventually, loader, plain


def read_stream(dataset, set_up, positions):
    """Asks for those samples as one trainer, of a maker in this process whose factory gives that dataset."""
    recipe = Recipe(dataset, torch.utils.data.default_convert, set_up)
    maker = _remote_maker.RemoteMaker(recipe, lambda: recipe, lambda: None, "here", False)
    first = _protocol.StreamRequest(1, 1, (7, 0, None), (1, 0), None, False, 1)
    requests = [first._replace(position=position) for position in positions]
    with mock.patch.object(torch.utils.data._utils.worker, "_worker_info"), _seeding.preserved():
        return [maker.reader_for(request).read(request)[1] for request in requests]


class MapStyleTest(RemoteCase):
    def test_batches_equal_local_ones_in_every_epoch(self):
        workers = self.start(Augmented, "--processes", 2).addresses
        for options in ({}, {"num_workers": 1}, {"batch_size": None}, {"persistent_workers": True}):
            with self.subTest(options):
                local = loader(Augmented(), shuffle=True, **{**options, "num_workers": 1})
                remote = loader(Augmented(), shuffle=True, workers=workers, **options)
                for _ in range(2):
                    self.assertEqual(plain(remote), plain(local))
                self.assertTrue(any(worker.batches for worker in remote.stats().workers))

    def test_one_address_stands_for_all_the_processes(self):
        command = self.start(Gated(self.folder), "--processes", 3, "--dataset-name", "gated")
        self.assertEqual(len(command.addresses), 1)
        batches = iter(loader(Augmented(), sampler=range(32, 96), workers=command.addresses,
                              dataset_name="gated"))
        eventually(lambda: len(list(self.folder.glob("read-*"))) == 3)
        # Any of them may yet lose its batch to a second try, so the batches need not name them all.
        readers = {int(path.name.split("-")[2]) for path in self.folder.glob("read-*")}
        self.assertEqual(readers, {child.pid for child in command.children()})
        (self.folder / "open").touch()
        self.assertEqual(plain(batches), plain(loader(Augmented(), sampler=range(32, 96))))

    def test_the_collation_of_the_factorys_loader_is_used(self):
        workers = self.start(torch.utils.data.DataLoader(Augmented(), collate_fn=sum_images)).addresses
        self.assertEqual(plain(loader(Augmented(), collate_fn=sum_images, workers=workers)),
                         plain(loader(Augmented(), collate_fn=sum_images)))

    def test_a_state_resumes_on_remote_workers(self):
        first = loader(Augmented(), shuffle=True, num_workers=1)
        batches = iter(first)
        list(itertools.islice(batches, 5))
        second = loader(Augmented(), shuffle=True, workers=self.start(Augmented).addresses)
        second.load_state_dict(first.state_dict())
        self.assertEqual(plain(second), plain(batches))

    def test_two_trainers_share_the_workers(self):
        workers = self.start(Augmented, "--processes", 2).addresses
        iterators = [iter(loader(Augmented(), batch_size=size, workers=workers)) for size in (3, 4)]
        with ThreadPoolExecutor(2) as threads:
            self.assertEqual(list(threads.map(plain, iterators)),
                             [plain(loader(Augmented(), batch_size=size)) for size in (3, 4)])

    def test_an_exception_keeps_its_type_and_the_epoch_goes_on(self):
        workers = self.start(Unusual).addresses
        batches = iter(loader(Unusual(), batch_size=None, sampler=[1, 5], workers=workers))
        with self.assertRaisesRegex(FileNotFoundError, f"(?s)at {workers[0]}.*__getitem__.*no sample 1"):
            next(batches)
        self.assertEqual(list(batches), [5])


class StreamTest(RemoteCase):
    def serve(self, kind, *flags):
        return self.start(lambda: torch.utils.data.DataLoader(kind(), worker_init_fn=choose_shard), *flags)

    def stream(self, kind=Shards, **options):
        return loader(kind(), worker_init_fn=choose_shard, **options)

    def test_each_address_is_one_more_place(self):
        workers = self.serve(Shards, "--processes", 2).addresses
        self.assertEqual(len(workers), 2)
        for options in ({}, {"batch_size": None}, {"persistent_workers": True}):
            with self.subTest(options):
                local = self.stream(num_workers=3, **options)
                mixed = self.stream(num_workers=1, workers=workers, **options)
                for _ in range(2):
                    self.assertEqual(plain(mixed), plain(local))

    def test_one_process_reads_other_places_for_other_trainers_by_turns(self):
        for kind in (Shards, LockedShards):
            with self.subTest(kind):
                workers = self.serve(kind).addresses
                remote = [iter(self.stream(kind, num_workers=count, workers=workers)) for count in (0, 1)]
                local = [iter(self.stream(kind, num_workers=count)) for count in (1, 2)]
                self.assertEqual(plain(zip(*remote)), plain(zip(*local)))

    def test_a_function_that_holds_the_stream_acts_on_the_one_that_is_read(self):
        def make(kind=torch.utils.data.DataLoader, **options):
            shards = Shards()
            return kind(shards, worker_init_fn=lambda number: setattr(shards, "shard", number), **options)

        workers = self.start(make, "--dataset-name", "shards").addresses
        self.assertEqual(plain(make(loader, num_workers=1, workers=workers, dataset_name="shards")),
                         plain(self.stream(num_workers=2)))

    def test_a_stream_that_a_function_holds_must_be_made_anew(self):
        shards = Shards()
        script = {"dataset": shards, "torch": torch}
        for text in ("lambda number: setattr(dataset, 'shard', number)",
                     "lambda number, held=dataset: setattr(held, 'shard', number)"):
            with self.subTest(text), self.assertRaisesRegex(TypeError, "make a new one on each call"):
                read_stream(shards, eval(text, script), [0])
        by_info = "lambda number: setattr(torch.utils.data.get_worker_info().dataset, 'shard', number)"
        self.assertEqual(read_stream(shards, eval(by_info, script), [1])[0][0], 1)

    def test_a_stream_that_was_dropped_for_another_is_replayed(self):
        def set_up(worker_id):
            tempfile.mkdtemp(dir=self.folder, prefix="set-up")
            choose_shard(worker_id)

        with mock.patch.multiple(_remote_maker, _STREAMS_ALWAYS_KEPT=1, _MAX_STREAMS=2):
            served = torch.utils.data.DataLoader(Shards(), worker_init_fn=set_up)
            workers = self.start(served, "--dataset-name", "shards").addresses
        iterators = [iter(self.stream(batch_size=12, workers=workers, dataset_name="shards"))
                     for _ in range(3)]
        expected = plain(self.stream(batch_size=12, num_workers=1))
        self.assertEqual(plain(zip(*iterators)), [3 * [batch] for batch in expected])
        self.assertGreater(len(list(self.folder.glob("set-up*"))), 3)

    def test_a_stream_that_is_asked_for_an_earlier_batch_gives_it_again(self):
        """A trainer asks so of a process that outlived their connection."""
        self.assertEqual(read_stream(CountsPasses(), None, [0, 1, 2, 1, 2]), [10, 11, 12, 11, 12])

    def test_a_killed_process_changes_no_batch(self):
        command = self.serve(Shards)
        batches = iter(self.stream(workers=command.addresses))
        taken = list(itertools.islice(batches, 7))
        command.children()[0].kill()
        self.assertEqual(plain([*taken, *batches]), plain(self.stream(num_workers=1)))

    def test_a_state_resumes_on_another_worker(self):
        first = self.stream(workers=self.serve(Shards).addresses)
        batches = iter(first)
        list(itertools.islice(batches, 7))
        second = self.stream(workers=self.serve(Shards).addresses)
        second.load_state_dict(first.state_dict())
        self.assertEqual(plain(second), plain(batches))

    def test_a_refused_place_is_an_error_beside_local_ones(self):
        workers = self.serve(Shards, "--dataset-name", "other").addresses
        with self.assertRaisesRegex(headrace_feed.DatasetMismatchError, "another name"):
            list(self.stream(num_workers=1, workers=workers))

    def test_an_address_cannot_hold_two_places(self):
        workers = self.serve(Shards).addresses
        with self.assertRaisesRegex(ValueError, "twice"):
            iter(self.stream(workers=2 * workers))


class TrustTest(RemoteCase):
    def test_an_object_from_a_worker_needs_trust_workers(self):
        options = {"batch_size": None, "sampler": [2], "workers": self.start(Unusual).addresses}
        with self.assertRaisesRegex(pickle.UnpicklingError, "Harmless.*trust_workers=True"):
            list(loader(Unusual(), **options))
        self.assertEqual([each.number for each in loader(Unusual(), trust_workers=True, **options)], [2])

    def test_an_object_from_a_trainer_needs_trust_trainers(self):
        options = {"batch_size": None, "sampler": [Harmless(8)], "trust_workers": True}
        with self.assertRaisesRegex(pickle.UnpicklingError, "Harmless.*--trust-trainers"):
            list(loader(Unusual(), workers=self.start(Unusual).addresses, **options))
        workers = self.start(Unusual, "--trust-trainers").addresses
        self.assertEqual(list(loader(Unusual(), workers=workers, **options)), [8])

    def test_a_key_admits_only_trainers_that_have_it(self):
        workers = self.start(Augmented, "--key-file", self.key_file("a")).addresses
        self.assertEqual(len(list(loader(Augmented(), workers=workers, key_file=self.key_file("a")))), 24)
        for key_file in (None, self.key_file("b")):
            with self.assertRaisesRegex(headrace_feed.Error, "key"):
                list(loader(Augmented(), workers=workers, key_file=key_file))


class NetworkTest(RemoteCase):
    def test_batches_cross_tcp_between_two_networks(self):
        isolated = ["unshare", "--user", "--map-root-user", "--net"]
        if not shutil.which("unshare") or not shutil.which("ip"):
            self.skipTest("it needs the programs unshare and ip")
        trial = subprocess.run([*isolated, "ip", "link", "add", "type", "veth"],
                               capture_output=True, text=True)
        if trial.returncode != 0:
            self.skipTest(f"this host allows no veth pair in a user namespace: {trial.stderr.strip()}")
        script = pathlib.Path(__file__).with_name("two_hosts.py")
        subprocess.run([*isolated, sys.executable, "-B", script, self.folder, self.key_file("a")],
                       timeout=2 * LIMIT_S, check=True)
