"""Measures headrace beside the tools a user would pick instead, and prints Markdown tables.

A machine's speed drifts, so the two sides take turns, and the result is the median of the ratios within
each turn. All run in a network namespace of their own under reno, since BBR's pacing halves loopback speed.
The exit status is 1 if a floor is missed. `./dev bench` installs and builds what this needs.
"""
import argparse
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from peers import MIB, Figures, Rig, RunFailed, output

Run = Callable[[Rig], Figures]


@dataclass(frozen=True)
class Metric:
    tool: str
    key: str
    unit: str
    scale: float = 1
    lower_is_better: bool = False


LATENCY = Metric("pingpong", "p50_us", "µs", lower_is_better=True)
RATE = Metric("throughput", "messages_per_s", "M messages/s", scale=1e-6)
BANDWIDTH = Metric("throughput", "gbit_per_s", "Gbit/s")


@dataclass(frozen=True)
class Case:
    transport: str
    size: int
    metric: Metric
    peers: Mapping[str, Run]  # With several, the best of each turn counts.
    floor: float | None = None

    def headrace(self, rig: Rig) -> Figures:
        return rig.headrace(self.metric.tool, self.transport, self.size)


CASES = {
    "tcp-latency": Case("tcp", 8, LATENCY, {"UCX": lambda rig: rig.ucx("tcp", "tag_lat", 8, 80_000)}, 0.9),
    "tcp-latency-bare": Case("tcp", 8, LATENCY, {"sockperf": Rig.sockperf}),
    "tcp-rate": Case("tcp", 64, RATE, {"ZeroMQ": lambda rig: rig.zeromq(64)}, 1),
    "tcp-bandwidth": Case("tcp", MIB, BANDWIDTH, {"ZeroMQ": lambda rig: rig.zeromq(MIB),
                                                  "iperf3": lambda rig: rig.iperf3(MIB)}, 0.95),
    "shm-latency": Case("shm", 8, LATENCY,
                        {"UCX": lambda rig: rig.ucx("sm,self", "tag_lat", 8, 2_000_000)}, 1.1),
    "shm-rate": Case("shm", 64, RATE, {"UCX": lambda rig: rig.ucx("sm,self", "tag_bw", 64, 10_000_000)}),
    "shm-bandwidth": Case("shm", MIB, BANDWIDTH,
                          {"UCX": lambda rig: rig.ucx("sm,self", "tag_bw", MIB, 9_000)}, 2),
}
FOOTPRINT = "footprint"

MOST_IDLE_CPU_PERCENT = 1
# A queue may still reach its full size after the warm-up. A cost per message would pass these by far.
MOST_ALLOCATIONS_PER_MESSAGE = 0.001
MOST_GROWTH_KIB = 1024


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*headings: str) -> None:
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size} B"


def compare(rig: Rig, name: str, case: Case, pairs: int) -> bool:
    """Prints one row. False if the case misses its floor."""
    metric = case.metric
    title = f"{name}, {size_text(case.size)}"
    floor = "none" if case.floor is None else f"{'≤' if metric.lower_is_better else '≥'} {case.floor:g}"
    if "UCX" in case.peers and not rig.ucx_perftest.exists():
        print_row(title, "", "UCX", "", "", floor, "skipped: no UCX; install micromamba, or give --ucx")
        return True

    ours: list[float] = []
    theirs: dict[str, list[float]] = {peer: [] for peer in case.peers}
    runs = [(ours, case.headrace), *((theirs[peer], run) for peer, run in case.peers.items())]
    for _ in range(pairs):
        for results, run in runs:
            results.append(run(rig)[metric.key] * metric.scale)
        runs.reverse()  # Neither side always goes first.

    best = min if metric.lower_is_better else max
    ratios = [mine / best(others) for mine, *others in zip(ours, *theirs.values())]
    ratio = median(ratios)
    met = case.floor is None or (ratio <= case.floor if metric.lower_is_better else ratio >= case.floor)
    print_row(title, f"{median(ours):.3g} {metric.unit}",
              ", ".join(f"{peer} {median(results):.3g}" for peer, results in theirs.items()),
              f"{ratio:.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}", floor,
              "" if case.floor is None else "met" if met else "MISSED")
    return met


def footprint(rig: Rig, transport: str, size: int) -> bool:
    """Prints one row. False if it passes a limit."""
    figures = rig.headrace("footprint", transport, size)
    met = (figures["idle_cpu_percent"] < MOST_IDLE_CPU_PERCENT
           and figures["allocations_per_message"] <= MOST_ALLOCATIONS_PER_MESSAGE
           and figures["resident_growth_kib"] <= MOST_GROWTH_KIB)
    print_row(f"{transport}, {size_text(size)}", f"{figures['idle_cpu_percent']:.2f}%",
              f"{figures['allocations']:.0f} in {figures['messages']:,} messages",
              f"{figures['resident_growth_kib']:.0f} KiB", "met" if met else "MISSED")
    return met


def machine(rig: Rig) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (f"{model[1] if model else platform.machine()}, Linux {platform.release()}, cores "
            f"{rig.server_cpu} and {rig.client_cpu}")


def describe(rig: Rig, pairs: int) -> str:
    return (f"{machine(rig)}; loopback under reno; medians of {pairs} turns of about "
            f"{rig.seconds} s a side. No receiver reads the payload.")


def enter_namespace() -> None:
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    try:
        output([*unshare, "true"])
    except RunFailed as error:
        raise RunFailed(f"cannot make a network namespace, so run this as root ({error})") from error
    os.execvp("unshare", [*unshare, sys.executable, "-B", sys.argv[0], "--in-namespace", *sys.argv[1:]])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_run_flags(parser: argparse.ArgumentParser, *, pairs: int = 5, pairs_help: str = "turns for each case",
                  seconds: int = 2, seconds_help: str = "length of each run") -> None:
    parser.add_argument("--pairs", type=positive, default=pairs, help=f"{pairs_help} ({pairs})")
    parser.add_argument("--seconds", type=positive, default=seconds, help=f"{seconds_help} ({seconds})")
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent.parent / "build/bench",
                        metavar="DIR", help="where the built tools are (build/bench)")


def usable_cores() -> list[int]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise RunFailed("the comparison needs two cores")
    return cpus


def parse_arguments() -> argparse.Namespace:
    names = [*CASES, FOOTPRINT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(names)}; the default is all")
    add_run_flags(parser)
    parser.add_argument("--ucx", type=Path, default=Path("/usr/bin/ucx_perftest"), metavar="FILE",
                        help="the ucx_perftest to run")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in names]:
        parser.error(f"there is no case {unknown[0]}; the cases are {', '.join(names)}")
    arguments.cases = arguments.cases or names
    return arguments


def measure(rig: Rig, names: Sequence[str], pairs: int) -> bool:
    print(describe(rig, pairs))
    met = []
    if compared := [name for name in names if name != FOOTPRINT]:
        print_head("case", "headrace", "peer", "median ratio", "spread", "floor", "result")
        met += [compare(rig, name, CASES[name], pairs) for name in compared]
    if FOOTPRINT in names:
        print_head("stream", "idle wait, of a core", "allocations", "resident growth", "result")
        met += [footprint(rig, transport, size) for transport in ("tcp", "shm") for size in (64, MIB)]
    return all(met)


def isolate(in_namespace: bool) -> list[int]:
    """Moves to a network namespace of its own under reno, and gives the cores that it may use."""
    cpus = usable_cores()
    if not in_namespace:
        enter_namespace()
    output(["ip", "link", "set", "lo", "up"])
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    return cpus


def main() -> int:
    arguments = parse_arguments()
    cpus = isolate(arguments.in_namespace)
    rig = Rig(arguments.programs, arguments.ucx, cpus[0], cpus[1], arguments.seconds)
    return 0 if measure(rig, arguments.cases, arguments.pairs) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"compare: {failure}")
