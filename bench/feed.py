"""Measures the feed beside PyTorch's DataLoader, pyzmq and Gloo, runs its scenarios, and prints Markdown.

A machine's speed drifts, so the sides take turns, and the result is the median of the ratios within each
turn. All run in a network namespace of their own under reno, since BBR's pacing halves loopback speed. The
exit status is 1 if a floor is missed, or a peer cannot be run.
"""
import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from command_line import add_cases, parse_flags
from harness import add_run_flags, isolate, machine, print_head, print_row
from peers import Figures, Rig, RunFailed, output

HERE = Path(__file__).parent
WINDOWS = 3
TRANSPORTS = ("tcp", "shm")
PEER_NAMES = {"dataloader": "DataLoader", "pyzmq": "pyzmq", "gloo": "Gloo"}
# pyzmq's best setting: otherwise malloc maps and unmaps each large frame, which makes it far slower.
TUNED_MALLOC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296:glibc.malloc.arena_max=1"

MOST_WIRE_RATIO = 0.35
MOST_STALL_S = {"kill": 1, "freeze": 3}
MOST_TIME_RATIO = 1.25
MOST_EXTRA_WORK = 0.05
# Starting an epoch is a call of its own, which takes some microseconds.
MOST_FIRST_WAIT_EXCESS_MS = 0.1
# The caps are on batches alone. A process also needs a heap, stacks and buffers for each connection.
PROCESS_MIB = 2
CONNECTION_MIB = 1 / 16


@dataclass(frozen=True)
class Bench:
    rig: Rig
    python: Path
    pairs: int

    def feed(self, transport: str, *flags: object) -> Figures:
        figures: Figures = json.loads(output([self.rig.programs / "feed", "--json", "--transport", transport,
                                              *flags]))
        return figures

    def peer(self, name: str, *flags: object) -> Figures:
        env = os.environ | ({"GLIBC_TUNABLES": TUNED_MALLOC} if name == "pyzmq" else {})
        text = output([self.python, "-B", HERE / "batch_peers.py", name, *flags], env)
        figures: Figures = json.loads(text.splitlines()[-1])  # Gloo prints lines of its own.
        return figures


@dataclass(frozen=True)
class Race:
    transport: str
    workload: str
    peers: Sequence[str]  # With several, the fastest of each turn counts.
    floor: float


RACES = {
    "shm-vision": Race("shm", "vision", ["dataloader"], 5),
    "shm-rec": Race("shm", "rec", ["dataloader"], 25),
    "tcp-vision": Race("tcp", "vision", ["pyzmq"], 1),
    "tcp-rec": Race("tcp", "rec", ["pyzmq", "gloo"], 2.5),
}


def print_result(met: bool, *cells: str) -> bool:
    print_row(*cells, "met" if met else "MISSED")
    return met


def summary(turns: Sequence[Figures]) -> str:
    rate, worker, trainer = (median(turn[key] for turn in turns)
                             for key in ("gb_per_s", "worker_cpu_s_per_gb", "trainer_cpu_s_per_gb"))
    return f"{rate:.3g} ({worker:.2f} + {trainer:.2f})"


def run_race(bench: Bench, name: str, race: Race) -> bool:
    flags = ["--workload", race.workload, "--windows", WINDOWS, "--seconds", bench.rig.seconds / WINDOWS]
    ours: list[Figures] = []
    theirs: dict[str, list[Figures]] = {peer: [] for peer in race.peers}
    runs = [(ours, partial(bench.feed, race.transport)),
            *((turns, partial(bench.peer, peer)) for peer, turns in theirs.items())]
    for _ in range(bench.pairs):
        for turns, run in runs:
            turns.append(run(*flags))
        runs.reverse()  # Neither side always goes first.

    ratios = [mine["gb_per_s"] / max(other["gb_per_s"] for other in others)
              for mine, *others in zip(ours, *theirs.values())]
    return print_result(median(ratios) >= race.floor, name, summary(ours),
                        ", ".join(f"{PEER_NAMES[peer]} {summary(turns)}" for peer, turns in theirs.items()),
                        f"{median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}", f"≥ {race.floor:g}")


def dedup(bench: Bench) -> Iterator[bool]:
    figures = bench.feed("tcp", "--scenario", "dedup")
    yield print_result(figures["wire_ratio"] <= MOST_WIRE_RATIO, "dedup, tcp",
                       f"{figures['wire_ratio']:.3f} of the bytes on the wire; {figures['batches']} batches "
                       "equal when expanded", f"≤ {MOST_WIRE_RATIO}")


def faults(bench: Bench) -> Iterator[bool]:
    for transport in TRANSPORTS:
        figures = bench.feed(transport, "--scenario", "faults")
        for fault, limit in MOST_STALL_S.items():
            stall = figures[f"stall_after_{fault}_s"]
            yield print_result(stall <= limit, f"faults, {transport}, {fault}",
                               f"longest stall {stall:.3f} s; {figures['batches']:,} batches exactly once",
                               f"≤ {limit} s")


def tail(bench: Bench) -> Iterator[bool]:
    for transport in TRANSPORTS:
        figures = bench.feed(transport, "--scenario", "tail")
        ratio, extra = figures["time_ratio"], figures["extra_work"]
        yield print_result(ratio <= MOST_TIME_RATIO and extra <= MOST_EXTRA_WORK, f"tail, {transport}",
                           f"{ratio:.2f} times the ideal, with {extra:.1%} extra work",
                           f"≤ {MOST_TIME_RATIO}, and ≤ {MOST_EXTRA_WORK:.0%}")


def epochs(bench: Bench) -> Iterator[bool]:
    for transport in TRANSPORTS:
        figures = bench.feed(transport, "--scenario", "epochs")
        first, other = figures["first_wait_ms"], figures["other_wait_ms"]
        yield print_result(first <= other + MOST_FIRST_WAIT_EXCESS_MS, f"epochs, {transport}",
                           f"{first:.3f} ms for an epoch's first batch, and {other:.3f} ms for any other",
                           f"within {MOST_FIRST_WAIT_EXCESS_MS} ms")


def fan(scenario: str, lone_end: str, bench: Bench) -> Iterator[bool]:
    for transport in TRANSPORTS:
        figures = bench.feed(transport, "--scenario", scenario)
        for end in ("worker", "trainer"):
            configured, peak, mapped = (figures[f"{end}_{key}_mib"]
                                        for key in ("configured", "peak", "mapped"))
            connections = figures["processes"] if end == lone_end else 1
            overhead = PROCESS_MIB + CONNECTION_MIB * connections
            who = f"the {end}" if end == lone_end else f"the largest of {figures['processes']} {end}s"
            yield print_result(peak <= configured + overhead, f"{scenario}, {transport}, {who}",
                               f"peak {peak:.1f} MiB, and {mapped:.1f} of its peers' mapped; the run took "
                               f"{figures['seconds']:.1f} s",
                               f"≤ {configured:g} MiB configured + {overhead:.1f} of overhead")


SCENARIOS: dict[str, Callable[[Bench], Iterator[bool]]] = {
    "dedup": dedup, "faults": faults, "tail": tail, "epochs": epochs,
    "fan-in": partial(fan, "fan-in", "trainer"), "fan-out": partial(fan, "fan-out", "worker"),
}


def peer_versions(python: Path) -> str:
    script = "import torch, zmq; print(f'PyTorch {torch.__version__}, pyzmq {zmq.__version__}')"
    try:
        return output([python, "-c", script]).strip()
    except RunFailed as error:
        raise RunFailed("give --python a Python that has torch, numpy and pyzmq "
                        f"({str(error).splitlines()[-1]})") from error


def measure(bench: Bench, names: Sequence[str]) -> bool:
    print(f"{machine(bench.rig)}; loopback under reno.")
    met = []
    if races := [name for name in names if name in RACES]:
        print(f"{peer_versions(bench.python)}; medians of {bench.pairs} turns of {bench.rig.seconds} s a "
              "side, in GB/s (CPU seconds per GB: worker + trainer). The trainer reads every cache line.")
        print_head("case", "headrace", "peer", "median ratio", "spread", "floor", "result")
        met += [run_race(bench, name, RACES[name]) for name in races]
    if scenarios := [name for name in names if name in SCENARIOS]:
        print_head("case", "measured, in one run", "limit", "result")
        met += [result for name in scenarios for result in SCENARIOS[name](bench)]
    return all(met)


def parse_arguments() -> argparse.Namespace:
    names = [*RACES, *SCENARIOS]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, names)
    add_run_flags(parser, pairs_help="turns for each case with a peer",
                  seconds_help=f"length of each run, which is the median of {WINDOWS} windows")
    parser.add_argument("--python", type=Path, default=cache / "headrace/pytorch/bin/python", metavar="PATH",
                        help="a Python with torch, numpy and pyzmq (~/.cache/headrace/pytorch/bin/python)")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parse_flags(parser)
    arguments.cases = arguments.cases or names
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cpus = isolate(arguments.in_namespace)
    # The tool and the peers pin themselves to these two cores.
    rig = Rig(arguments.programs.absolute(), Path(), cpus[0], cpus[-1], arguments.seconds)
    return 0 if measure(Bench(rig, arguments.python, arguments.pairs), arguments.cases) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"feed: {failure}")
