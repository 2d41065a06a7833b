"""Trainers under `ulimit -v`, each in a process of its own."""
import subprocess
import sys

from support import LIMIT_S, FeedCase

from headrace_feed import BatchId, BatchWriter

# It forks a trainer for each number of KiB that is to be left, and prints what became of it.
TRAINERS = """
import os, resource, sys
import numpy
from headrace_feed import Error, Loader
for spare in sys.argv[2:]:
    if child := os.fork():
        if status := os.waitpid(child, 0)[1]:
            print(spare, "ended with status", status)
        continue
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (int(spare) << 10), resource.RLIM_INFINITY))
    try:
        loader = Loader([sys.argv[1]], convert=numpy.from_dlpack, no_worker_timeout=1, hold_timeout=0.2)
        outcome = [int(batch["x"][-1]) for batch in loader.epoch(0)], loader.stats().workers[0].transport
    except (Error, MemoryError) as error:
        outcome = error
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print(spare, outcome)
    os._exit(0)
"""


def mebibyte(id: BatchId, writer: BatchWriter) -> None:
    writer.empty("x", 1 << 20, "uint8")[-1] = id.index


class AddressSpace(FeedCase):
    def outcomes(self, *spare_kib: int) -> list[str]:
        command = [sys.executable, "-uc", TRAINERS, self.worker(mebibyte, 4).address, *map(str, spare_kib)]
        ended = subprocess.run(command, text=True, capture_output=True, timeout=LIMIT_S, check=True)
        lines = ended.stdout.splitlines()
        self.assertEqual(len(lines), len(spare_kib), ended.stderr)
        return lines

    def test_a_trainer_needs_no_room_for_the_workers_pool(self) -> None:
        for outcome in self.outcomes(200 << 10, 1000 << 10):
            self.assertIn("([0, 1, 2, 3], 'shm')", outcome)

    def test_a_trainer_with_next_to_no_room_is_told_of_the_limit(self) -> None:
        for outcome in self.outcomes(*range(8 << 10, (9 << 10) + 1, 128), 12 << 10):
            self.assertRegex(outcome, r"ulimit -v|\[0, 1, 2, 3\]")
