"""Measures how well a channel fills a long path, a crowded one and a capped one, and prints a Markdown table.

A ratio is the median of pairs that take turns. The exit status is 1 if a target is missed.
`./dev bench paths` installs and builds what this needs.
"""
import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from command_line import add_cases, parse_flags
from harness import add_run_flags, machine, print_head, usable_cores
from hosts import BOTH, change, enter_rig, headrace, iperf3_sum
from peers import MIB, Rig, RunFailed, output
from rows import Row, Rows, print_rows, ratio_row

LARGE = 16 * MIB
SENDERS = 16


@contextmanager
def delay_line(rig: Rig, round_trip_ms: float, mbit_per_connection: float = 0) -> Iterator[None]:
    """Carries both rails, until its input is closed."""
    command = [str(word) for word in (rig.programs / "delay_line", round_trip_ms, mbit_per_connection)]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT) as line:
        assert line.stdout
        if (greeting := line.stdout.readline()) != "ready\n":
            raise RunFailed(greeting)
        yield


def two_against_one(pairs: int, case: str, measure: Callable[[Sequence[int]], float],
                    unit: str = "Gbit/s") -> Row:
    return ratio_row(pairs, f"{case}: two rails against one", 0.95, lambda: measure(BOTH),
                     lambda: measure([0]), unit)


def long_path(rig: Rig, pairs: int) -> Rows:
    def stream(rails: Sequence[int]) -> float:
        return float(headrace(rig, "throughput", LARGE, rails).figures["gbit_per_s"])

    def single(rails: Sequence[int]) -> float:
        return 1e6 / float(headrace(rig, "pingpong", 4 * MIB, rails).figures["p50_us"])

    with delay_line(rig, 20):
        yield two_against_one(pairs, "a round trip of 20 ms, a stream of 16 MiB", stream)
        yield two_against_one(pairs, "a round trip of 20 ms, 4 MiB at a time", single, "transfers/s")


def incast(rig: Rig, pairs: int) -> Rows:
    def rate(rails: Sequence[int]) -> float:
        figures = json.loads(output(["taskset", "-c", f"{rig.server_cpu},{rig.client_cpu}",
                                     rig.programs / "fan_in", SENDERS, len(rails), rig.seconds]))
        if figures["failovers"] != 0:
            raise RunFailed("a healthy rail was given up")
        return float(figures["gbit_per_s"])

    yield two_against_one(pairs, f"an incast of {SENDERS} on loopback, 4 MiB", rate)


def loopback(rig: Rig, pairs: int) -> Rows:
    def rate(rails: Sequence[int]) -> float:
        return rig.headrace("throughput", "tcp", LARGE, "--rails", len(rails))["gbit_per_s"]

    yield two_against_one(pairs, "loopback, 16 MiB", rate)


def capped(rig: Rig, pairs: int) -> Rows:
    with delay_line(rig, 1, 200):
        yield ratio_row(pairs, "each connection capped at 200 Mbit/s, 16 MiB: defaults against iperf3 -P 8",
                        0.9, lambda: float(headrace(rig, "throughput", LARGE, [0]).figures["gbit_per_s"]),
                        lambda: iperf3_sum(rig, [0], connections=8))


CASES = {"long": long_path, "incast": incast, "loopback": loopback, "capped": capped}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, CASES)
    add_run_flags(parser, pairs=5, pairs_help="pairs for each row", seconds=3)
    arguments = parse_flags(parser)
    cpus = usable_cores()
    enter_rig()
    change("line")
    rig = Rig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
    print(f"{machine(rig)}; under reno; {arguments.pairs} pairs of {rig.seconds} s. The figures are medians, "
          "with the range of the ratio in brackets.")
    print_head("case", "measured", "target", "result")
    met = [print_rows(name, CASES[name](rig, arguments.pairs)) for name in arguments.cases or CASES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RunFailed) as failure:
        sys.exit(f"paths: {failure}")
