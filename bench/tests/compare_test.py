"""The comparison's arithmetic, its limits, and what it writes into the docs. No speed is asserted."""
import contextlib
import io
import os
import unittest
from pathlib import Path

from compare import ROOT, Report
from duel import BANDWIDTH, LATENCY, OURS, Case, Metric, Outcome, duel
from peers import Rig, RunFailed

CPUS = sorted(os.sched_getaffinity(0))
RIG = Rig(Path(os.environ["PROGRAM_DIR"]), Path(), CPUS[0], CPUS[-1], 0.05)


def outcome(metric: Metric, target: float, **figures: list[float]) -> Outcome:
    case = Case("tcp", 8, metric, {name: Rig.sockperf for name in figures if name != OURS}, target)
    turns = {side: [{metric.key: value} for value in values] for side, values in figures.items()}
    return Outcome(case, turns)


class Comparison(unittest.TestCase):
    def test_ratios_are_taken_within_turns_against_the_best_rival(self) -> None:
        figures = {OURS: [10.0, 20, 40], "low": [5.0, 10, 20], "high": [20.0, 16, 32]}
        rate = outcome(BANDWIDTH, 1.5, **figures)
        self.assertEqual(rate.cells()[2:], ["high: 20", "1.25", "0.50-1.25", "≥ 1.5: **missed**"])
        latency = outcome(LATENCY, 2, **figures)
        self.assertEqual(latency.cells()[2:], ["low: 10", "2.00", "2.00-2.00", "≤ 2"])

    def test_the_tools_run_beside_the_limits_and_idle_channels(self) -> None:
        for transport, metric, limit in (("shm", LATENCY, "cache-line"), ("shm", BANDWIDTH, "memcpy"),
                                         ("tcp", LATENCY, "socket-latency"),
                                         ("tcp", BANDWIDTH, "socket-stream"),
                                         ("tcp", BANDWIDTH, "socket-steps")):
            with self.subTest(limit):
                rivals = {limit: lambda rig: rig.limit(limit, 4096, 1 << 20)}
                result = duel(RIG, Case(transport, 4096, metric, rivals, flags=("--idle-channels", 12)), 1)
                self.assertGreater(result.ratio(), 0)

    def test_an_unknown_limit_is_refused(self) -> None:
        with self.assertRaisesRegex(RunFailed, "the arguments are cache-line"):
            RIG.limit("light", 8)

    def test_publishing_replaces_only_the_tables_that_were_measured(self) -> None:
        report = Report()
        with contextlib.redirect_stdout(io.StringIO()):
            report.add("sweep", ("size",), ("8 B",))
        before = "a\n<!-- cpu -->\nkept\n<!-- end -->\n<!-- sweep -->\nold\n<!-- end -->\nb\n"
        self.assertEqual(report.put_into(before), before.replace("old", "| size |\n| --- |\n| 8 B |"))
        with self.assertRaisesRegex(RunFailed, "no place for the table 'sweep'"):
            report.put_into("a\n")

    def test_the_docs_have_a_place_for_each_table(self) -> None:
        page = (ROOT / "docs/performance.md").read_text()
        tables = {name: [f"new {name}"] for name in ("targets", "cpu", "footprint", "sweep")}
        self.assertEqual(Report(tables).put_into(page).count("-->\nnew "), len(tables))


if __name__ == "__main__":
    unittest.main()
