"""Ctrl-C, and the ways in which a trainer ends. None leaves a process behind."""
import contextlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from headrace import DataLoader
from support import LIMIT_S, Fault, LoaderCase, Numbers, counters, hang, is_running, worker_pids

EXITING = """
import sys
from headrace import DataLoader
from support import Numbers, take, worker_pids
import torch

persistent = DataLoader(Numbers(), num_workers=1, persistent_workers=True)
take(persistent)
unfinished = iter(DataLoader(torch.ones(100, 100_000), num_workers=1))
kept = next(unfinished)
print(*worker_pids())
sys.exit(7)
"""


class Trainers(LoaderCase):
    def start_trainer(self, main):
        """Runs `main(pipe)` in a process group of its own, as a shell does. It sends its workers' pids."""
        ours, theirs = multiprocessing.Pipe()

        def run():
            os.setpgrp()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            main(theirs)

        trainer = multiprocessing.Process(target=run)
        trainer.start()
        workers = self.receive(ours)
        self.addCleanup(self.kill_survivors, workers)
        self.assertEqual(len(workers), 2)
        return trainer, workers, ours

    def receive(self, pipe):
        self.assertTrue(pipe.poll(LIMIT_S))
        return pipe.recv()

    def kill_survivors(self, pids):
        for pid in filter(is_running, pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def assert_all_end(self, pids):
        self.eventually(lambda: not any(map(is_running, pids)), "a worker outlived its trainer")

    def test_ctrl_c_interrupts_a_wait_and_ends_the_workers(self):
        fault = Fault(hang, 1, times=100)

        def main(pipe):
            try:
                for _ in DataLoader(Numbers(9, fault), num_workers=2):
                    pipe.send(worker_pids())
            except KeyboardInterrupt:
                sys.exit(130)

        trainer, workers, _ = self.start_trainer(main)
        self.eventually(lambda: fault.counts[0])
        os.killpg(trainer.pid, signal.SIGINT)
        trainer.join(LIMIT_S)
        self.assertEqual(trainer.exitcode, 130)
        self.assert_all_end(workers)

    def test_a_trainer_with_no_room_for_shared_memory_loads_and_exits(self):
        def main(pipe):
            resource.setrlimit(resource.RLIMIT_FSIZE, (256 << 10, 256 << 10))
            iterator = iter(DataLoader(Numbers(9), None, num_workers=2))
            pipe.send(worker_pids())
            sys.exit(list(iterator) != list(range(9)))

        trainer, workers, _ = self.start_trainer(main)
        trainer.join(LIMIT_S)
        self.assertEqual(trainer.exitcode, 0)
        self.assert_all_end(workers)

    def test_a_wait_that_was_interrupted_loses_no_batch(self):
        released = counters(1)

        def main(pipe):
            dataset = Numbers(9, lambda sample: sample != 1 or self.eventually(lambda: released[0]))
            # With a fixed prefetch the trainer sends no request as it waits, so only the wait is interrupted.
            iterator = iter(DataLoader(dataset, None, num_workers=2, prefetch_factor=2))
            seen = [next(iterator)]
            pipe.send(worker_pids())
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                seen.append(next(iterator))
            released[0] = 1
            pipe.send(seen + list(iterator))

        _, _, pipe = self.start_trainer(main)
        self.assertEqual(self.receive(pipe), list(range(9)))

    def test_a_trainer_that_handles_ctrl_c_can_go_on(self):
        def main(pipe):
            iterator = iter(DataLoader(Numbers(50), None, num_workers=2))
            seen = [next(iterator)]
            with contextlib.suppress(KeyboardInterrupt):
                pipe.send(worker_pids())
                hang()
            pipe.send(seen + list(iterator))

        trainer, _, pipe = self.start_trainer(main)
        os.killpg(trainer.pid, signal.SIGINT)
        self.assertEqual(self.receive(pipe), list(range(50)))

    def test_a_killed_trainer_leaves_no_worker_even_a_hung_one(self):
        fault = Fault(hang, 1)

        def main(pipe):
            iterator = iter(DataLoader(Numbers(9, fault), num_workers=2))
            next(iterator)
            pipe.send(worker_pids())
            hang()

        trainer, workers, _ = self.start_trainer(main)
        self.eventually(lambda: fault.counts[0])
        trainer.kill()
        self.assert_all_end(workers)

    def test_the_interpreter_exits_quietly_with_loaders_at_work(self):
        path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        result = subprocess.run([sys.executable, "-c", EXITING], env={**os.environ, "PYTHONPATH": path},
                                text=True,
                                capture_output=True, timeout=2 * LIMIT_S)
        workers = [int(pid) for pid in result.stdout.split()]
        self.addCleanup(self.kill_survivors, workers)
        self.assertEqual((result.returncode, result.stderr, len(workers)), (7, "", 2))
        self.assert_all_end(workers)

    def test_a_forked_child_starts_persistent_workers_of_its_own(self):
        loader = DataLoader(Numbers(3), None, num_workers=1, persistent_workers=True)
        list(loader)
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.Process(target=lambda: theirs.send(list(loader)))
        child.start()
        child.join(LIMIT_S)
        self.assertEqual(child.exitcode, 0)
        self.assertEqual([ours.recv(), list(loader)], [[0, 1, 2]] * 2)

    def test_a_forked_child_that_drops_the_iterator_leaves_the_workers_alone(self):
        iterators = [iter(DataLoader(Numbers(50), None, num_workers=2))]
        seen = [next(iterators[0])]
        workers = worker_pids()
        child = multiprocessing.Process(target=iterators.clear)
        child.start()
        child.join(LIMIT_S)
        self.assertEqual(child.exitcode, 0)
        seen += [next(iterators[0]) for _ in range(20)]
        self.assertEqual(worker_pids(), workers)
        self.assertEqual(seen + list(iterators[0]), list(range(50)))
