"""Measures the latency of `Fabric` beside fi_pingpong, in turns, and prints a Markdown table.

Both use libfabric's `tcp` provider on the loopback of a network namespace of their own. fi_pingpong gives
only a mean, so means are compared. The exit status is 1 if a target is missed.
"""
import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from command_line import parse_flags
from duel import HEADINGS, LATENCY, Case, duel
from harness import add_run_flags, isolate, machine, print_head, print_row, size_text
from peers import MIB, Figures, Rig, RunFailed, output, serving

MEAN_LATENCY = replace(LATENCY, key="mean_us")
# fi_pingpong runs for a count. These take about a second.
ROUND_TRIPS = {8: 60_000, MIB: 2_000}


class MeanLatency(Case):
    def headrace(self, rig: Rig) -> Figures:
        row = rig.headrace("pingpong", "fabric", self.size, "--fabric-provider", "tcp")
        return {"mean_us": rig.seconds * 1e6 / row["messages"]}

    def title(self) -> str:
        return f"`Fabric` on `tcp`, {size_text(self.size)} latency"


def fi_pingpong(size: int, rig: Rig) -> Figures:
    port = rig.new_port()
    count = int(ROUND_TRIPS[size] * rig.seconds)
    tool = ["fi_pingpong", "-p", "tcp", "-e", "rdm", "-d", "lo", "-S", size, "-I", count]
    with serving(port, ["taskset", "-c", rig.server_cpu, *tool, "-B", port]):
        text = output(["taskset", "-c", rig.client_cpu, *tool, "-P", port, "127.0.0.1"])
    headings, row = (line.split() for line in text.splitlines()[-2:])
    return {"mean_us": float(row[headings.index("usec/xfer")])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parse_flags(parser)
    cpus = isolate(arguments.in_namespace)
    rig = Rig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
    release = output(["fi_info", "--version"]).splitlines()[1].replace(":", "")
    print(f"{machine(rig)}, {release}; medians of {arguments.pairs} turns of about {rig.seconds} s a side.")
    print_head(*HEADINGS)
    met = []
    for size in ROUND_TRIPS:
        case = MeanLatency("fabric", size, MEAN_LATENCY, {"fi_pingpong": partial(fi_pingpong, size)}, 1.15)
        outcome = duel(rig, case, arguments.pairs)
        print_row(*outcome.cells())
        met.append(outcome.met())
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"fabric: {failure}")
