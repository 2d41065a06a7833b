"""Runs bench/feed as a user would. Nothing here asserts a speed. PROGRAM_DIR names where it is."""
import json
import os
import signal
import time
import unittest
from collections.abc import Callable
from pathlib import Path

from tools_test import LIMIT_S, Row, ToolTest

BRIEFLY = "--seconds 0.02 --windows 3"


def state_of(pid: int) -> str:
    """As ps gives it, or nothing once the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except OSError:
        return ""


def children_of(pid: int) -> list[int]:
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class FeedTest(ToolTest):
    def figures(self, flags: str) -> Row:
        row: Row = json.loads(self.succeeds(self.start(f"feed --json {flags}")))
        return row

    def eventually(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LIMIT_S
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)


class Rate(FeedTest):
    def test_vision_is_lent_on_shm(self) -> None:
        row = self.figures(f"--workload vision --transport shm {BRIEFLY}")
        self.assertEqual((row["carried_by"], row["tensors"], row["lent_share"]), ("shm", 2, 1))
        self.assertAlmostEqual(row["batch_mb"], 256 * (3 * 224 * 224 + 8) / 1e6)
        self.assertAlmostEqual(row["gb_per_s"] * 1e3 / row["batches_per_s"], row["batch_mb"], places=3)
        self.assertTrue(0 < row["least_gb_per_s"] <= row["gb_per_s"] <= row["most_gb_per_s"], row)

    def test_rec_on_tcp(self) -> None:
        row = self.figures(f"--workload rec --transport tcp --prefetch 2 {BRIEFLY}")
        self.assertEqual([row[key] for key in ("carried_by", "tensors", "prefetch", "lent_share")],
                         ["tcp", 54, 2, 0])
        self.assertAlmostEqual(row["batch_mb"], 4.06, delta=0.05)
        self.assertGreater(row["worker_cpu_s_per_gb"], 0)
        self.assertGreater(row["trainer_cpu_s_per_gb"], 0)

    def test_table_without_borrowing_or_pinning(self) -> None:
        out = self.succeeds(self.start(f"feed --workload rec --transport shm --no-borrow --no-pin {BRIEFLY}"))
        for line in (r"cores +any", r"GB/s +\d+\.\d\d", r"share lent in place +0\.00"):
            self.assertRegex(out, rf"(?m)^{line}$")


class Scenarios(FeedTest):
    def test_dedup(self) -> None:
        row = self.figures("--scenario dedup --transport tcp --batches 3")
        self.assertTrue(0.25 < row["wire_ratio"] <= 0.35, row)
        for kind in ("whole", "deduplicated"):
            self.assertTrue(1 < row[f"{kind}_wire_mb"] / row[f"{kind}_payload_mb"] < 1.05, row)
        self.assertIsNone(self.figures("--scenario dedup --transport shm --batches 1")["wire_ratio"])

    def test_faults(self) -> None:
        for transport in ("tcp", "shm"):
            row = self.figures(f"--scenario faults --transport {transport} --batches 200")
            self.assertEqual(row["batches"], 200)
            self.assertGreaterEqual(row["asked_again"], 2)
            self.assertGreater(row["stall_after_freeze_s"], 0)

    def test_pacing(self) -> None:
        row = self.figures("--scenario tail --transport tcp --batches 16")
        self.assertTrue(row["time_ratio"] >= 1 and row["extra_work"] >= 0, row)
        self.assertEqual(self.figures("--scenario epochs --transport shm --batches 2")["batches"], 20)

    def test_fans(self) -> None:
        for scenario, lone_end in (("fan-in", "trainer"), ("fan-out", "worker")):
            for transport in ("tcp", "shm"):
                row = self.figures(f"--scenario {scenario} --transport {transport} --processes 4 "
                                   "--batches 64")
                self.assertEqual((row["batches"], row[f"{lone_end}_configured_mib"]), (64, 32))
                self.assertGreaterEqual(row["worker_peak_mib"], row["worker_connected_mib"] + 0.9)
                self.assertEqual(row["trainer_mapped_mib"] >= 1, transport == "shm", row)


class Failures(FeedTest):
    def test_help(self) -> None:
        self.assertIn("fan-out", self.succeeds(self.start("feed --help")))

    def test_bad_flags_are_named(self) -> None:
        for flags, cause in (("--workload text", "--workload"), ("--seconds nan", "--seconds"),
                             ("--windows 0", "--windows"), ("--batches 5", "--batches does not go with"),
                             ("--scenario faults --batches 5", "at least 100"),
                             ("--scenario fan-out --batches 65", "multiple"),
                             ("--scenario fan-in --transport pigeon", "pigeon is unknown"),
                             ("--scenario fan-out --processes 4 --prefetch 5000", "trainer 0: .*prefetch")):
            with self.subTest(flags):
                self.fails(self.start(f"feed {flags}"), cause)

    def test_a_killed_trainer_fails_the_run(self) -> None:
        tool = self.start("feed --scenario fan-out --processes 2 --batches 1000000")
        self.eventually(lambda: len(children_of(tool.pid)) == 3)
        victim = children_of(tool.pid)[1]
        os.kill(victim, signal.SIGKILL)
        self.fails(tool, rf"(trainer 0|process {victim}) ended early")

    def test_children_go_with_the_tool(self) -> None:
        tool = self.start("feed --scenario faults --batches 1000000")
        self.eventually(lambda: len(children_of(tool.pid)) == 3)
        children = children_of(tool.pid)
        tool.kill()
        self.eventually(lambda: all(state_of(child) in ("", "Z") for child in children))


if __name__ == "__main__":
    unittest.main()
