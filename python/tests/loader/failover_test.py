"""Workers that die, freeze or hang. A run with no fault is the reference."""
import os
import signal
import sys
from unittest import mock

import torch
from torch.utils.data import IterableDataset, get_worker_info

from headrace import DataLoader
from support import (Augmented, Fault, LoaderCase, Numbers, StatefulStream, StockLoader, Stream,
                     StreamWithStatefulIterator, counters, die, epochs, freeze, hang, is_running, plain,
                     seed_all, take, worker_pids)

STREAMS = (Stream, StatefulStream, StreamWithStatefulIterator)

# A worker that cannot stop is then killed at the end of its epoch without a wait of 5 s.
short_grace = mock.patch("headrace._workers._STOP_GRACE_S", 0.1)


def run(dataset, loader_class=DataLoader, count=2, **options):
    seed_all(1)
    return epochs(loader_class(dataset, 2, **options), count)


class MapStyle(LoaderCase):
    def assert_unchanged(self, fault, **options):
        expected = run(Augmented(40), shuffle=True, **options)
        self.assertEqual(run(Augmented(40, fault), shuffle=True, **options), expected)
        self.assertNotIn(0, fault.counts)

    def test_killed_workers_change_no_batch(self):
        for options in ({"num_workers": 1}, {"num_workers": 3},
                        {"num_workers": 2, "persistent_workers": True}):
            with self.subTest(**options):
                self.assert_unchanged(Fault(die, 0, 17), **options)

    def test_a_worker_that_exits_changes_no_batch(self):
        for leave in (lambda: os._exit(0), sys.exit):
            self.assert_unchanged(Fault(leave, 17), num_workers=1)

    def test_a_frozen_worker_is_replaced(self):
        fault = Fault(freeze, 17)
        self.assert_unchanged(fault, num_workers=1)
        self.eventually(lambda: not is_running(fault.pids[0]))

    @short_grace
    def test_a_frozen_worker_does_not_outlive_an_epoch_that_the_others_finish(self):
        fault = Fault(freeze, 17)
        self.assert_unchanged(fault, num_workers=2)
        self.eventually(lambda: not is_running(fault.pids[0]))

    def test_all_the_workers_killed_at_once_and_between_epochs(self):
        def kill_all():
            workers = worker_pids()
            self.assertTrue(workers)
            for pid in workers:
                os.kill(pid, signal.SIGKILL)

        options = {"num_workers": 2, "persistent_workers": True}
        expected = run(Augmented(200), **options)
        seed_all(1)
        loader = DataLoader(Augmented(200), 2, **options)
        iterator = iter(loader)
        first = take(iterator, 3)
        kill_all()
        first += take(iterator)
        kill_all()
        self.assertEqual([first, take(loader)], expected)

    def test_a_replacement_has_the_id_and_the_worker_init_fn_of_the_dead_worker(self):
        starts = counters(2)
        victim = counters(1)

        def count(worker):
            starts[worker] += 1

        def note_and_die():
            self.eventually(lambda: all(starts))
            victim[0] = get_worker_info().id
            die()

        iterator = iter(DataLoader(Numbers(visit=Fault(note_and_die, 5)), sampler=range(10**9), num_workers=2,
                                   worker_init_fn=count))
        self.eventually(lambda: next(iterator) is not None and sum(starts) == 3)
        self.assertEqual((starts[victim[0]], len(worker_pids())), (2, 2))

    def test_batches_that_a_killed_worker_made_stay_valid(self):
        rows = torch.arange(60, dtype=torch.int32)[:, None].expand(60, 50_000)
        fault = Fault(die, 30)
        kept = list(DataLoader(Numbers(60, fault), 2, num_workers=1,
                               collate_fn=lambda indices: rows[indices]))
        self.assertEqual(list(fault.counts), [1])
        self.assertTrue(torch.equal(torch.cat(kept), rows))

    def test_out_of_order_each_batch_still_comes_once(self):
        fault = Fault(die, 7, 30)
        self.assertEqual(sorted(DataLoader(Numbers(50, fault), None, num_workers=2, in_order=False)),
                         list(range(50)))
        self.assertNotIn(0, fault.counts)


class Streams(LoaderCase):
    def assert_unchanged(self, kind, fault, **options):
        expected = run(kind(14, 9), StockLoader, num_workers=2)
        self.assertEqual(run(kind(14, 9, visit=fault), num_workers=2, **options), expected)
        self.assertNotIn(0, fault.counts)

    def test_killed_workers_change_no_batch(self):
        for kind in STREAMS:
            with self.subTest(kind.__name__):
                self.assert_unchanged(kind, Fault(die, 0, 9, 108))

    def test_with_few_snapshots(self):
        self.assert_unchanged(StatefulStream, Fault(die, 11, 103), snapshot_every_n_steps=4)

    def test_a_frozen_worker_is_replaced(self):
        """It takes 5 s to notice one. Each kind of stream then goes on as it does after a kill."""
        fault = Fault(freeze, 9)
        self.assert_unchanged(StatefulStream, fault)
        self.eventually(lambda: not is_running(fault.pids[0]))

    def test_a_persistent_stream_that_counts_its_passes(self):
        class Counting(Stream):
            passes = 0

            def numbers(self):
                self.passes += 1
                return [number + 1000 * self.passes for number in super().numbers()]

        options = {"count": 4, "num_workers": 2, "persistent_workers": True}
        fault = Fault(die, 3000, 4105)
        self.assertEqual(run(Counting(14, 9, visit=fault), **options),
                         run(Counting(14, 9), StockLoader, **options))
        self.assertNotIn(0, fault.counts)

    def test_a_persistent_worker_killed_in_a_later_epoch(self):
        """Its generators have run on from the earlier epochs."""
        options = {"count": 3, "num_workers": 2, "persistent_workers": True}
        for kind in STREAMS:
            visits = counters(1)

            def visit(sample):
                if sample == 9:
                    visits[0] += 1
                    if visits[0] == 2:
                        die()

            with self.subTest(kind.__name__):
                self.assertEqual(run(kind(14, 9, visit=visit), **options),
                                 run(kind(14, 9), StockLoader, **options))
                self.assertGreater(visits[0], 3)

    def test_a_persistent_stream_that_carries_its_position_over_broken_epochs(self):
        def broken_epochs(loader_class, fault=None, **options):
            seed_all(1)
            loader = loader_class(StatefulStream(40, 33, visit=fault), 2, num_workers=2,
                                  persistent_workers=True, **options)
            return [take(loader, steps) for steps in (1, 2, 1, 3, None, 2)]

        expected = broken_epochs(StockLoader)
        for samples in ((7, 104), (13, 109), (25, 117)):
            fault = Fault(die, *samples)
            with self.subTest(samples=samples):
                self.assertEqual(broken_epochs(DataLoader, fault, snapshot_every_n_steps=3), expected)
                self.assertNotIn(0, fault.counts)

    def test_a_stream_with_state_is_not_read_again_from_its_start(self):
        for kind in (StatefulStream, StreamWithStatefulIterator):
            reads = counters(90)
            fault = Fault(die, 80)

            def visit(sample):
                reads[sample] += 1
                fault(sample)

            with self.subTest(kind.__name__):
                take(DataLoader(kind(90, visit=visit), 2, num_workers=1, prefetch_factor=2))
                self.assertEqual((reads[:60], reads[80]), ([1] * 60, 2))

    def test_a_state_that_leaves_out_the_shuffle(self):
        class Shuffled(StatefulStream):
            def numbers(self):
                ordered = super().numbers()
                return [ordered[index] for index in torch.randperm(len(ordered))]

        # Three deaths at one place could all fall on one batch, which would then be blamed.
        for samples in ((3, 7, 104), (7, 11)):
            self.assert_unchanged(Shuffled, Fault(die, *samples))

    def test_out_of_order_each_sample_still_comes_once(self):
        fault = Fault(die, 9, 104)
        loader = DataLoader(StatefulStream(14, 9, visit=fault), None, num_workers=2, in_order=False)
        self.assertEqual(sorted(sample[0] for sample in loader), [*range(14), *range(100, 109)])
        self.assertNotIn(0, fault.counts)

    def test_a_stream_that_replays_otherwise_is_warned_of(self):
        fault = Fault(die, 30)

        class Unrepeatable(IterableDataset):
            def __iter__(self):
                for number in range(40):
                    fault(number)
                    yield os.getpid()

        seen = []
        with self.assertRaisesRegex(RuntimeWarning, "differs"):
            for pid in DataLoader(Unrepeatable(), None, num_workers=1, prefetch_factor=2):
                seen.append(pid)
        self.assertEqual(set(seen), {fault.pids[0]}, "the warning must come before any sample of the replay")


class BadSamples(LoaderCase):
    def test_one_that_always_kills_its_worker_ends_in_an_error(self):
        for make, count in ((lambda fault: Numbers(22, fault), 1), (lambda fault: Numbers(22, fault), 2),
                            (lambda fault: Stream(22, 22, visit=fault), 2)):
            fault = Fault(die, 9, times=1000)
            dataset = make(fault)
            with self.subTest(type(dataset).__name__, num_workers=count):
                with self.assertRaisesRegex(RuntimeError, "worker"):
                    take(DataLoader(dataset, 2, num_workers=count))
                self.assertLess(fault.counts[0], 10)

    def test_workers_that_always_die_as_they_start_end_in_an_error(self):
        starts = counters(1)

        def crash(worker):
            starts[0] += 1
            die()

        with self.assertRaisesRegex(RuntimeError, "worker"):
            take(DataLoader(Numbers(), num_workers=2, worker_init_fn=crash))
        self.assertLess(starts[0], 20)

    def test_after_the_error_the_other_stream_is_whole_and_the_state_keeps_the_lost_one(self):
        """The error drops all that was prefetched, so the other worker has to go back to its start."""
        prefetched = counters(1)
        fault = Fault(lambda: self.eventually(lambda: prefetched[0]) or die(), 0, times=3)

        def visit(sample):
            if sample == 101:
                prefetched[0] = 1
            fault(sample)

        loader = DataLoader(StatefulStream(3, 3, visit=visit), None, num_workers=2)
        iterator = iter(loader)
        with self.assertRaisesRegex(RuntimeError, "exited unexpectedly"):
            next(iterator)
        state = loader.state_dict()
        self.assertEqual([sample[0] for sample in iterator], [100, 101, 102])
        loader.load_state_dict(state)
        self.assertEqual([sample[0] for sample in loader], [0, 100, 1, 101, 2, 102])

    def test_the_next_call_passes_a_batch_that_kills_its_workers(self):
        iterator = iter(DataLoader(Numbers(4, Fault(die, 0, times=1000)), None, num_workers=1))
        with self.assertRaisesRegex(RuntimeError, "exited unexpectedly"):
            next(iterator)
        self.assertEqual(list(iterator), [1, 2, 3])

    @mock.patch("headrace._workers._FROZEN_CHECKS", 3)
    def test_a_worker_that_freezes_as_it_starts_is_replaced(self):
        fault = Fault(freeze, 0)
        self.assertEqual(list(DataLoader(Numbers(3), None, num_workers=1, worker_init_fn=fault)), [0, 1, 2])
        self.eventually(lambda: not is_running(fault.pids[0]))

    def test_batch_timeout_replaces_a_hung_worker(self):
        for make in (lambda fault: Augmented(22, fault), lambda fault: StatefulStream(22, visit=fault)):
            fault = Fault(hang, 9)
            dataset = make(fault)
            with self.subTest(type(dataset).__name__):
                expected = run(make(None), count=1, num_workers=1)
                self.assertEqual(run(dataset, count=1, num_workers=1, batch_timeout=1), expected)
                self.eventually(lambda: not is_running(fault.pids[0]))

    def test_one_that_always_outlasts_batch_timeout_ends_in_an_error(self):
        fault = Fault(hang, 0, times=1000)
        with self.assertRaisesRegex(RuntimeError, "batch_timeout"):
            take(DataLoader(Numbers(4, fault), num_workers=1, batch_timeout=0.2))
        self.assertLess(fault.counts[0], 10)

    @short_grace
    def test_another_worker_makes_a_batch_that_hangs_once(self):
        fault = Fault(hang, 9)
        self.assertEqual([plain(batch) for batch in DataLoader(Numbers(22, fault), None, num_workers=2)],
                         take(range(22)))
        self.eventually(lambda: not is_running(fault.pids[0]))
