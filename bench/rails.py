"""Measures the scheduler on two shaped rails between network namespaces, and prints a Markdown table.

A ratio is the median of pairs that take turns. Any other target must hold in the worst run. The exit status
is 1 if a target is missed. `./dev bench rails` installs and builds what this needs.
"""
import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from statistics import median

from command_line import add_cases, parse_flags
from harness import add_run_flags, machine, print_head
from hosts import BOTH, Event, Run, Sample, enter_rig, headrace, iperf3_sum, reset
from peers import MIB, Rig, RunFailed
from plot import TERMINALS, draw_failover
from rows import Row, Rows, limit_row, print_rows, ratio_row, spread

ROOT = Path(__file__).parent.parent
LARGE = 16 * MIB
RATES = "4gbit 1gbit"
GBIT_PER_S = (4, 1)
RAIL_NAMES = [f"{rate} Gbit/s rail" for rate in GBIT_PER_S]


@dataclass(frozen=True)
class Bench:
    rig: Rig
    pairs: int
    plot: Path


def goodput(bench: Bench, rails: Sequence[int] = BOTH) -> float:
    return float(headrace(bench.rig, "throughput", LARGE, rails).figures["gbit_per_s"])


def both_rails(bench: Bench) -> Rows:
    yield ratio_row(bench.pairs, "4 + 1 Gbit/s, 16 MiB, against the sum of two iperf3", 0.95,
                    lambda: goodput(bench), lambda: iperf3_sum(bench.rig))


def slow_rail(bench: Bench) -> Rows:
    reset("4gbit 40mbit")
    yield ratio_row(bench.pairs, "4 Gbit/s + 40 Mbit/s, 16 MiB, against the fast rail alone", 0.97,
                    lambda: goodput(bench), lambda: goodput(bench, [0]))


def mean_rate(samples: Sequence[Sample]) -> float:
    gbit = sum(sum(sample.gbit_per_s) * (sample.end_s - sample.start_s) for sample in samples)
    return gbit / (samples[-1].end_s - samples[0].start_s)


def recovery_s(run: Run, gbit_per_s: float) -> float:
    """Until the end of the first sample at this rate that the next half second, and the rest, bear out."""
    swapped_s, = run.events_s
    after = [sample for sample in run.samples if sample.start_s >= swapped_s]
    for index, first in enumerate(after):
        rest = after[index:]
        soon = [sample for sample in rest if sample.start_s < first.start_s + 0.5]
        if len(soon) < len(rest) and min(map(mean_rate, ([first], soon, rest))) >= gbit_per_s:
            return first.end_s - swapped_s
    return inf


def swap(bench: Bench) -> Rows:
    total = iperf3_sum(bench.rig)
    times = []
    for _ in range(bench.pairs):
        reset(RATES)
        events = [Event(bench.rig.seconds / 4, "rates 1gbit 4gbit")]
        times.append(recovery_s(headrace(bench.rig, "throughput", LARGE, events=events), 0.9 * total))
    yield limit_row("the rates swap, 16 MiB: back to 0.9 of the sum", times, 1, "s", 2,
                    f"; iperf3's sum is {total:.2f} Gbit/s")


def cut_and_heal(bench: Bench, rail: int, cut_s: float, healed_s: float, end_s: float) -> Run:
    # Gaps between 16 MiB messages would say little: one takes 134 ms on the slower rail alone.
    run = headrace(bench.rig, "throughput", MIB, seconds=end_s,
                   events=[Event(cut_s, f"cut {rail}"), Event(healed_s, f"heal {rail}")])
    if run.figures["rails"][rail]["failovers"] == 0:
        raise RunFailed(f"the {RAIL_NAMES[rail]} was cut and never failed over")
    return run


def return_s(run: Run, rail: int) -> float:
    """From healing until the rail carries half of its rate. Probes alone are not traffic."""
    healed_s = run.events_s[1]
    return next((sample.end_s - healed_s for sample in run.samples
                 if sample.start_s >= healed_s and sample.gbit_per_s[rail] >= GBIT_PER_S[rail] / 2), inf)


def cut(bench: Bench) -> Rows:
    seconds = bench.rig.seconds
    for rail in BOTH:
        # Cuts of different lengths heal at different points between two redials.
        heals_s = [seconds * 0.6 + 0.17 * turn for turn in range(bench.pairs)]
        runs = [cut_and_heal(bench, rail, seconds / 6, at_s, at_s + seconds + 0.2) for at_s in heals_s]
        case = f"the {RAIL_NAMES[rail]} is black-holed, 1 MiB"
        messages = sum(run.figures["messages"] for run in runs)
        mistaken = sum(run.figures["rails"][1 - rail]["failovers"] for run in runs)
        # A lost, repeated or damaged message would have failed the run.
        yield Row(f"{case}: lost", f"none of {messages:,}; the other rail failed over {mistaken} times",
                  "none", all(run.figures["verified"] for run in runs))
        yield limit_row(f"{case}: longest stall", [run.figures["max_stall_ms"] for run in runs],
                        200, "ms", 0, "")
        yield limit_row(f"{case}: at half its rate after healing", [return_s(run, rail) for run in runs],
                        3, "s", 2, "")


def under_load(row: Row, rates: Sequence[float], capacity: float) -> Row:
    """Meeting a target on a path with room to spare shows nothing."""
    saturated = min(rates) >= 0.8 * capacity
    note = f"; bulk {median(rates):.2f} Gbit/s{'' if saturated else ', NOT SATURATED'}"
    return replace(row, measured=row.measured + note, met=row.met and saturated)


def urgent(bench: Bench) -> Rows:
    runs = [headrace(bench.rig, "flows urgent", LARGE).figures for _ in range(bench.pairs)]

    def typical_ms(key: str) -> str:
        return f"{median(run[key] for run in runs) / 1000:.2f}"

    row = limit_row("urgent 64 B beside bulk on 4 + 1 Gbit/s: one-way p99",
                    [run["one_way_p99_us"] / 1000 for run in runs], 2, "ms", 2,
                    f"; p50 {typical_ms('one_way_p50_us')}; round trip p50 {typical_ms('round_trip_p50_us')}"
                    f", p99 {typical_ms('round_trip_p99_us')}")
    yield under_load(row, [run["gbit_per_s"] for run in runs], sum(GBIT_PER_S))


def weights(bench: Bench) -> Rows:
    for case, end in (("weights", "sender"), ("receive-weights", "receiver")):
        runs = [headrace(bench.rig, f"flows {case}", 4 * MIB, [0]).figures for _ in range(bench.pairs)]
        ratios = [inf if run["ratio"] is None else float(run["ratio"]) for run in runs]
        worst = max(ratios, key=lambda ratio: abs(ratio - 3))
        row = Row(f"two channels on the {RAIL_NAMES[0]}, 4 MiB, weighted 3:1 by the {end}",
                  f"{worst:.2f} ({spread(ratios, 2)})", "2.7-3.3", 2.7 <= worst <= 3.3)
        yield under_load(row, [run["gbit_per_s"] for run in runs], GBIT_PER_S[0])


def loopback(bench: Bench, verify: bool = True) -> Rows:
    def rate(rails: int) -> float:
        flags = ["--rails", rails, *(["--verify"] if verify else [])]
        return bench.rig.headrace("throughput", "tcp", LARGE, *flags)["gbit_per_s"]

    yield ratio_row(bench.pairs,
                    f"two loopback rails against one, 16 MiB{'' if verify else ', not verified'}",
                    0.97, lambda: rate(2), lambda: rate(1))


def plot(bench: Bench) -> Rows:
    run = cut_and_heal(bench, 0, 1.5, 3, 5.5)
    stall = f"longest stall {run.figures['max_stall_ms']:.0f} ms"
    draw_failover(run, f"One stream of verified 1 MiB messages on two TCP rails: {stall}", RAIL_NAMES,
                  bench.plot)
    yield Row("plot of a cut and a recovery", f"wrote {bench.plot}; {stall}", "", None)


Cases = dict[str, Callable[[Bench], Rows]]
USUAL: Cases = {"sum": both_rails, "slow": slow_rail, "swap": swap, "cut": cut, "urgent": urgent,
                "weights": weights, "loopback": loopback}
# Checking the pattern takes CPU time from both sides of the loopback case, which narrows any gap.
ON_REQUEST: Cases = {"loopback-unverified": partial(loopback, verify=False), "plot": plot}
CASES = USUAL | ON_REQUEST


def measure(bench: Bench, name: str) -> Rows:
    reset(RATES)
    yield from CASES[name](bench)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, CASES, f"by default {', '.join(USUAL)}; and only by name {', '.join(ON_REQUEST)}")
    add_run_flags(parser, pairs=3, pairs_help="pairs, or runs, for each row",
                  seconds=3, seconds_help="length of most runs")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/failover.svg", metavar="FILE",
                        help="for plot: the .svg or .png to write (docs/failover.svg)")
    arguments = parse_flags(parser)
    if arguments.plot.suffix not in TERMINALS:
        parser.error("--plot takes a .svg or .png file")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    enter_rig()
    cpus = sorted(os.sched_getaffinity(0))[:2]
    rig = Rig(arguments.programs, Path(), cpus[0], cpus[-1], arguments.seconds)
    bench = Bench(rig, arguments.pairs, arguments.plot)
    print(f"{machine(rig)}; veth rails shaped by tbf, under reno; {bench.pairs} pairs or runs of about "
          f"{rig.seconds} s. Ratios are medians and the rest worst runs, with the range in brackets.")
    print_head("case", "measured", "target", "result")
    return 0 if all([print_rows(name, measure(bench, name)) for name in arguments.cases or USUAL]) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as failure:
        sys.exit(f"rails: {failure}")
