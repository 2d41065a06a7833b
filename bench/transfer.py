"""Measures scattered lists, completions and the engine on loopback, and prints a Markdown table.

The two sides of a row take turns, and its ratio is the median of the turns. All cases take about 4 minutes.
The exit status is 1 if a target is missed. `./dev bench transfer` installs and builds what this needs.
"""
import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from cases import KIB, LARGE_SEGMENTS
from command_line import add_cases, parse_flags
from harness import add_run_flags, isolate, machine, print_head
from peers import UCX_TRANSPORTS, Figures, PeerMissing, Rig, RunFailed, output
from rows import Row, Rows, print_rows, ratio_row, row_of_ratios, spread, take_turns

PIECE = 16 * KIB
PIECES = 34_000
SIZE = PIECES * PIECE
SMALL_PIECE = 4 * KIB
TRANSPORTS = ("shm", "tcp")
OPERATIONS = ("write", "read")

# Who provides the window, and UCX's settings. On shared memory a put is a `memcpy` into a window that UCX
# has allocated, and a message into any other.
UCX_SETUPS: Mapping[str, Mapping[str, tuple[str, Mapping[str, str]]]] = {
    "shm": {"into memory that it allocated": ("allocated", {}),
            "into the caller's memory": ("registered", {})},
    "tcp": {"with its defaults": ("registered", {}),
            "with 1 MiB segments": ("registered", LARGE_SEGMENTS)},
}


@dataclass(frozen=True)
class Bench:
    rig: Rig
    pairs: int
    python: Path | None

    def throughput(self, transport: str, op: str, piece: int | None = None) -> float:
        flags = ("--piece", piece) if piece else ()
        return self.rig.headrace("throughput", transport, SIZE, "--op", op, *flags)["gbit_per_s"]

    def scattered_memcpy(self) -> float:
        return self.rig.limit("scattered-memcpy", PIECE, SIZE)["gbit_per_s"]

    def from_python(self, transport: str, op: str) -> float:
        if self.python is None:
            raise RunFailed("give --python a Python that has headrace and NumPy")
        rig = self.rig
        return float(json.loads(output([
            self.python, "-B", Path(__file__).with_name("transfer_turn.py"), transport, op, PIECES, PIECE,
            rig.seconds, rig.server_cpu, rig.client_cpu]))["gbit_per_s"])

    def ucx_puts(self, transport: str, window: str, settings: Mapping[str, str]) -> float:
        rig = self.rig
        program = rig.programs / "ucx_puts"
        if not program.exists():
            raise PeerMissing(f"there is no {program}; install micromamba, and run ./dev bench transfer")
        env = os.environ | {"UCX_TLS": UCX_TRANSPORTS[transport], "UCX_NET_DEVICES": "lo",
                            "UCX_LOG_FILE": "stderr", **settings}
        command = [program, window, SMALL_PIECE, SIZE, rig.seconds, rig.server_cpu, rig.client_cpu]
        return float(json.loads(output(command, env))["gbit_per_s"])

    def trial(self, name: str, transport: str, variant: str, count: int) -> Figures:
        """These settle in half the time, since none waits for a transfer of `SIZE`."""
        cores = f"{self.rig.server_cpu},{self.rig.client_cpu}"
        figures: Figures = json.loads(output(["taskset", "-c", cores, self.rig.programs / "transfer", name,
                                              transport, variant, count, self.rig.seconds / 2]))
        return figures

    def figure(self, key: str, name: str, transport: str, variant: str, count: int) -> Callable[[], float]:
        return lambda: self.trial(name, transport, variant, count)[key]


def title(transport: str, text: str) -> str:
    return f"`{transport.title()}`, {text}"


def lists(bench: Bench, transport: str) -> Rows:
    for op in OPERATIONS:
        if transport == "shm":
            rival, limit = "a scattered `memcpy`", partial(bench.scattered_memcpy)
        else:
            rival, limit = f"one contiguous {op}", partial(bench.throughput, transport, op)
        case = title(transport, f"{op} of {PIECES:,} pieces of 16 KiB, against {rival}")
        yield ratio_row(bench.pairs, case, 0.9, partial(bench.throughput, transport, op, PIECE), limit)


def python(bench: Bench, transport: str) -> Rows:
    for op in OPERATIONS:
        yield ratio_row(bench.pairs, title(transport, f"{op} of those pieces from Python, against C++"), 0.95,
                        partial(bench.from_python, transport, op),
                        partial(bench.throughput, transport, op, PIECE))


def ucx(bench: Bench, transport: str) -> Rows:
    """The target holds against each of UCX's setups, and so against its best."""
    setups = UCX_SETUPS[transport]
    puts = [partial(bench.ucx_puts, transport, *setup) for setup in setups.values()]
    ours, *theirs = take_turns(bench.pairs, partial(bench.throughput, transport, "write", SMALL_PIECE), *puts)
    for name, rates in zip(setups, theirs):
        case = title(transport, f"pieces of 4 KiB through {SIZE / 1e6:.0f} MB, against UCX's puts {name}")
        yield row_of_ratios(case, 2 if transport == "shm" else 5, ours, rates)


def million(bench: Bench) -> Rows:
    for transport, op in product(TRANSPORTS, OPERATIONS):
        many, few = take_turns(bench.pairs, *(partial(bench.trial, "pieces", transport, op, count)
                                              for count in (1_000_000, 100_000)))
        for cost, key, unit in (("CPU time", "ns_each", "ns"), ("peak memory", "bytes_each", "B")):
            case = title(transport, f"{op}: {cost} for each of 1,000,000 pieces, against 100,000")
            yield row_of_ratios(case, 1.2, [turn[key] for turn in many], [turn[key] for turn in few], unit,
                                at_most=True)


def completions(bench: Bench) -> Rows:
    """It times a whole round: a send, its arrival, the pop, and the next receive.

    In random order, that includes the cache misses of matching one tag among all.
    """
    for variant, messages in (("oldest", "8 B, oldest first"), ("empty", "empty, oldest first"),
                              ("newest", "8 B, newest first"), ("random", "8 B, in random order")):
        among = partial(bench.figure, "ns_each", "completions", "shm", variant)
        case = title("shm", f"a completion among 100,000 receives, against among 10 ({messages})")
        yield ratio_row(bench.pairs, case, 1.5, among(100_000), among(10), "ns", at_most=True)


def posters(bench: Bench) -> Rows:
    for transport in TRANSPORTS:
        through = partial(bench.figure, "gbit_per_s", "posters", transport)
        case = title(transport, "four threads send 64 KiB on an engine, against a node behind a mutex")
        yield ratio_row(bench.pairs, case, 1, through("engine", 4), through("mutex", 4))


def shares(bench: Bench) -> Rows:
    """Threads do not spin here, so their time is all work. It shows their cost, and not how they scale."""
    for transport in TRANSPORTS:
        counts = (1, 2, 4)
        runs = take_turns(bench.pairs, *(partial(bench.trial, "shares", transport, "write", count)
                                         for count in counts))
        for count, turns in zip(counts, runs):
            ends = "; ".join(f"{end} {thread_costs(turns, end, count)}" for end in ("initiator", "owner"))
            parts = [turn[f"owner_{thread}_gb"] / gigabytes(turn, count)
                     for turn in turns for thread in range(count)]
            rate = median(gigabytes(turn, count) * 8 / turn["seconds"] for turn in turns)
            yield Row(title(transport, f"write of 16 KiB pieces, CPU s/GB of each thread of {count}"),
                      f"{ends}; each carries {spread(parts, 2)} of {rate:.1f} Gbit/s", "", None)


def gigabytes(turn: Figures, threads: int) -> float:
    return sum(turn[f"owner_{thread}_gb"] for thread in range(threads))


def thread_costs(turns: list[Figures], end: str, threads: int) -> str:
    def cost(name: str) -> str:
        costs = [turn[f"{name}_cpu_s"] / turn[f"{name}_gb"] for turn in turns if turn[f"{name}_gb"] > 0]
        return f"{median(costs):.3f}" if costs else "unused"

    return ", ".join(cost(f"{end}_{thread}") for thread in range(threads))


CASES: Mapping[str, Callable[[Bench], Rows]] = {
    **{f"{transport}-{case.__name__}": partial(case, transport=transport)
       for case in (lists, python, ucx) for transport in TRANSPORTS},
    "million": million, "completions": completions, "posters": posters, "shares": shares,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, CASES)
    add_run_flags(parser, pairs=3, pairs_help="turns for each row", seconds=1)
    parser.add_argument("--python", type=Path, metavar="FILE", help="a Python that has headrace and NumPy")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    return parse_flags(parser)


def main() -> int:
    arguments = parse_arguments()
    cpus = isolate(arguments.in_namespace)
    rig = Rig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
    bench = Bench(rig, arguments.pairs, arguments.python)
    print(f"{machine(rig)}; loopback under reno; {bench.pairs} turns of about {rig.seconds} s. Ratios are "
          "medians, with the range in brackets.")
    print_head("case", "measured", "target", "result")
    return 0 if all([print_rows(name, CASES[name](bench)) for name in arguments.cases or CASES]) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RunFailed) as failure:
        sys.exit(f"transfer: {failure}")
