"""`stats()` and the trace say why a trainer waits."""
import json
import os
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from headrace import DataLoader
from support import Fault, LoaderCase, Numbers, counters, die, take


def slowly(sample):
    time.sleep(0.02)


class Stats(LoaderCase):
    def test_there_are_none_before_the_first_epoch_or_without_workers(self):
        self.assertIsNone(DataLoader(Numbers(), num_workers=2).stats())
        loader = DataLoader(Numbers(), 4)
        take(loader)
        self.assertIsNone(loader.stats())

    def test_they_can_be_read_after_the_epoch(self):
        loader = DataLoader(Numbers(), 4, num_workers=2)
        take(loader)
        self.assertEqual(loader.stats().batches, 6)

    def test_slow_workers(self):
        loader = DataLoader(Numbers(visit=slowly), sampler=range(10**9), num_workers=2)
        iterator = iter(loader)
        take(iterator, 20)
        self.eventually(lambda: next(iterator) is not None and loader.stats().bottleneck == "workers")
        stats = loader.stats()
        self.assertGreater(stats.stall_seconds, 0)
        self.assertGreater(stats.make_seconds.p50, 0.015)
        self.assertEqual({worker.transport for worker in stats.workers if worker.batches}, {"shm"})

    def test_a_slow_trainer(self):
        loader = DataLoader(Numbers(), sampler=range(10**9), num_workers=1)
        iterator = iter(loader)
        self.eventually(lambda: slowly(next(iterator)) or loader.stats().bottleneck == "trainer")
        self.eventually(lambda: loader.stats().queue_depth > 0)

    def test_another_thread_sees_which_batch_is_awaited(self):
        released = counters(1)
        loader = DataLoader(Numbers(6, lambda sample: sample != 3 or self.eventually(lambda: released[0])),
                            num_workers=1)
        trainer = threading.Thread(target=take, args=(iter(loader),))
        trainer.start()
        try:
            self.eventually(lambda: (awaited := loader.stats().awaited) and awaited.id.index == 3
                            and awaited.worker)
        finally:
            released[0] = 1
            trainer.join()

    def test_a_lost_worker_is_counted_and_logged(self):
        loader = DataLoader(Numbers(22, Fault(die, 9)), num_workers=1, persistent_workers=True)
        with self.assertLogs("headrace") as logs:
            take(loader)
        self.assertRegex(logs.output[0], "worker 0 .* is being replaced")
        self.assertGreater(loader.stats().asked_again, 0)


class Trace(LoaderCase):
    def test_it_shows_the_wait_its_cause_and_the_workers_part(self):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "trace.json")
            with mock.patch.dict(os.environ, HEADRACE_TRACE=str(path)):
                take(DataLoader(Numbers(10, slowly), num_workers=1))
                self.assert_no_worker_is_left()
            events = json.loads(path.read_text())
        ours = {event["name"] for event in events if event.get("pid") == os.getpid()}
        theirs = {event["name"] for event in events if event.get("pid") != os.getpid()}
        self.assertIn("wait", ours)
        self.assertTrue(any(name.startswith("make on ") for name in ours), ours)
        self.assertIn("make", theirs)
