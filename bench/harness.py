"""What the benchmark scripts share: their flags, a namespace to run in, and Markdown tables."""
import argparse
import os
import platform
import re
import sys
from pathlib import Path

from command_line import whole_seconds
from peers import MIB, Rig, RunFailed, output


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(*headings: str) -> str:
    return f"{table_row(*headings)}\n{table_row(*['---'] * len(headings))}"


def print_row(*cells: str) -> None:
    print(table_row(*cells), flush=True)


def print_head(*headings: str) -> None:
    print(f"\n{table_head(*headings)}", flush=True)


def size_text(size: int) -> str:
    return next(f"{size // unit} {name}" for unit, name in ((MIB, "MiB"), (1024, "KiB"), (1, "B"))
                if size % unit == 0)


def machine(rig: Rig) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (f"{model[1] if model else platform.machine()}, Linux {platform.release()}, cores "
            f"{rig.server_cpu} and {rig.client_cpu}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_run_flags(parser: argparse.ArgumentParser, *, pairs: int = 5, pairs_help: str = "turns for each case",
                  seconds: int = 2, seconds_help: str = "length of each run") -> None:
    parser.add_argument("--pairs", type=positive, default=pairs, help=f"{pairs_help} ({pairs})")
    parser.add_argument("--seconds", type=whole_seconds, default=seconds, help=f"{seconds_help} ({seconds})")
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent.parent / "build/bench",
                        metavar="DIR", help="where the built tools are (build/bench)")


def usable_cores() -> list[int]:
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise RunFailed("the comparison needs two cores")
    return cpus


def enter_namespace() -> None:
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    try:
        output([*unshare, "true"])
    except RunFailed as error:
        raise RunFailed(f"cannot make a network namespace, so run this as root ({error})") from error
    os.execvp("unshare", [*unshare, sys.executable, "-B", sys.argv[0], "--in-namespace", *sys.argv[1:]])


def isolate(in_namespace: bool) -> list[int]:
    """Moves to a network namespace of its own under reno, and gives the cores that it may use."""
    cpus = usable_cores()
    if not in_namespace:
        enter_namespace()
    output(["ip", "link", "set", "lo", "up"])
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    return cpus
