"""Trains under torchrun with two ranks and two workers, and compares the weights of several runs."""
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

import torch

import ranks
import train

HERE = Path(__file__).parent
LIMIT_S = 300


class Training(unittest.TestCase):
    directory: Path
    workers: dict[str, subprocess.Popen[str]]
    reports: list[dict[str, Any]]

    @classmethod
    def start(cls, *arguments: str | Path, **environment: str) -> subprocess.Popen[str]:
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True,
                                   env={**os.environ, "OMP_NUM_THREADS": "1", **environment})
        cls.addClassCleanup(process.communicate)
        # Not SIGKILL, so that torchrun ends its ranks.
        cls.addClassCleanup(process.terminate)
        return process

    @classmethod
    def setUpClass(cls) -> None:
        directory = tempfile.TemporaryDirectory()
        cls.addClassCleanup(directory.cleanup)
        cls.directory = Path(directory.name)
        cls.workers = {}
        for worker in [cls.start(Path(train.__file__).with_name("worker.py")) for _ in range(2)]:
            assert worker.stdout
            cls.workers[worker.stdout.readline().strip()] = worker
        # PyTorch's TCP store listens on every interface whatever address it is given, so files stand in.
        torchrun = cls.start(
            "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1",
            "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={cls.directory}/store",
            f"--log-dir={cls.directory}/logs", HERE / "ranks.py", cls.directory,
            *(f"{address}={worker.pid}" for address, worker in cls.workers.items()),
            GLOO_SOCKET_IFNAME="lo", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        if status := torchrun.wait(LIMIT_S):
            raise RuntimeError(f"torchrun ended with status {status}")
        cls.reports = [json.loads((cls.directory / f"rank{rank}.json").read_text()) for rank in range(2)]

    def bits(self, run: str) -> dict[str, bytes]:
        weights = torch.load(self.directory / f"{run}.pt")
        self.assertEqual(len(weights), 4)
        return {name: tensor.numpy().tobytes() for name, tensor in weights.items()}

    def differing(self, run: str) -> list[str]:
        """The parameters that are not, bit for bit, those of the run fed from local memory."""
        expected = self.bits("memory")
        return [name for name, bits in self.bits(run).items() if bits != expected[name]]

    def test_a_worker_killed_mid_epoch_changes_no_bit(self) -> None:
        victim = self.reports[0]["victim"]
        self.assertEqual(self.workers[victim].poll(), -signal.SIGKILL)
        served = 0
        for report in self.reports:
            self.assertIn(" epoch=1 next=10 ", report["state_at_kill"])
            before, after = ({worker["address"]: worker for worker in report[when]["workers"]}
                             for when in ("at_kill", "last"))
            served += before[victim]["batches"]
            self.assertEqual(before[victim]["state"], "ready")
            self.assertEqual(after[victim]["losses"], before[victim]["losses"] + 1)
            self.assertEqual(after[victim]["state"], "connecting")
            self.assertEqual(report["last"]["batches"], ranks.STEPS)
        self.assertGreaterEqual(served, ranks.KILL_STEP)
        self.assertEqual(self.differing("killed"), [])

    def test_resuming_from_a_mid_epoch_checkpoint_changes_no_bit(self) -> None:
        self.assertIn(" epoch=1 next=7 ", torch.load(self.directory / "checkpoint")["loader"])
        self.assertFalse((self.directory / "crashed.pt").exists())
        for report in self.reports:
            self.assertEqual(report["resumed_steps"], list(range(ranks.CHECKPOINT_STEP + 1, ranks.STEPS + 1)))
        self.assertEqual(self.differing("resumed"), [])

    def test_the_model_learns(self) -> None:
        model = train.make_model()
        self.assertLess(train.accuracy(model), 0.3)
        model.load_state_dict(torch.load(self.directory / "killed.pt"))
        self.assertGreater(train.accuracy(model), 0.8)

    def test_another_seed_gives_other_weights(self) -> None:
        self.assertEqual(len(self.differing("other_seed")), 4)
