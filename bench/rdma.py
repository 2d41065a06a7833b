"""Measures headrace beside perftest on the same RDMA devices, in turns, and prints a Markdown table.
A second table shows how a channel with Rdma and Tcp splits large messages.

Both dial from the address HEADRACE_RDMA_FROM to HEADRACE_RDMA_TO, which must be this machine's. Without
those, `./dev bench rdma` runs this in one boot of the guest, whose speeds say nothing about hardware.
For a port with no IP address, such as InfiniBand without IPoIB, set HEADRACE_RDMA_TO to 127.0.0.1 and
HEADRACE_RDMA_DEVICES to the device's name. Both ends then use that device.
The exit status is 1 if a floor is missed.
"""
import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from command_line import add_cases, parse_flags
from duel import BANDWIDTH, HEADINGS, LATENCY, Case, Run, duel
from harness import add_run_flags, print_head, print_row
from peers import MIB, Figures, Rig, RunFailed, output

TO = os.environ.get("HEADRACE_RDMA_TO", "")
FROM = os.environ.get("HEADRACE_RDMA_FROM", TO)
DEVICE = os.environ.get("HEADRACE_RDMA_DEVICES", "") if TO == "127.0.0.1" else ""
PIECE = 16 << 10
LIST = 4 * MIB
EMULATED = "headrace_guest" in Path("/proc/cmdline").read_text()


@contextmanager
def across_the_link(name: str) -> Iterator[None]:
    """Within one device Soft-RoCE skips the network stack, and is faster by half. So check the path."""
    def packets() -> int:
        return int(Path("/sys/class/net/a0/statistics/tx_packets").read_text())

    before = packets() if EMULATED else 0
    yield
    if EMULATED and not DEVICE and packets() - before < 100:
        raise RunFailed(f"{name} did not cross the guest's link")


@contextmanager
def serving(cpu: int, command: Sequence[object]) -> Iterator[subprocess.Popen[str]]:
    words = [str(word) for word in ["taskset", "-c", cpu, *command]]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            yield server
        finally:
            server.kill()


class RdmaRig(Rig):
    # perftest runs for a count, so it is given as much as our last run moved.
    messages = 0
    moved = 0

    def headrace(self, tool: str, transport: str, size: int, *flags: object) -> Figures:
        program = [self.programs / tool, "--json", "--transport", transport]
        listener = [*program, "--trust-network", "--listen", f"{TO}:0"]
        with across_the_link(tool), serving(self.server_cpu, listener) as server:
            assert server.stdout
            line = server.stdout.readline()
            if not line.startswith("{"):
                raise RunFailed(line.strip())
            figures: dict[str, Any] = json.loads(output([
                *program, "--connect", json.loads(line)["listening"], "--bind", FROM, "--size", size,
                "--seconds", self.seconds, "--cpu", self.client_cpu, *flags]))
        if "--direct" in flags and any("direct" in one["what"] for one in figures["fallbacks"]):
            raise RunFailed(f"the window was not direct: {figures['fallbacks']}")
        self.messages = int(figures["messages"])
        self.moved = self.messages * size
        return figures

    def perftest(self, tool: str, size: int, count: int, *flags: str) -> list[str]:
        """Gives the row of results."""
        port = self.new_port()
        program = [tool, *(["-d", DEVICE] if DEVICE else ["-R"]), "-F", "-p", port, "-s", size,
                   "-n", max(count, 5), *flags]
        listeners = ["ss", "-ltn"] if DEVICE else ["rdma", "resource", "show", "cm_id"]
        with across_the_link(tool), serving(self.server_cpu, [*program, "--source_ip", TO]) as server:
            deadline = time.monotonic() + 10
            while not re.search(f"LISTEN.*:{port} ", output(listeners)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RunFailed(f"{tool} did not start listening")
                time.sleep(0.05)
            text = output(["taskset", "-c", self.client_cpu, *program, "--source_ip", FROM, TO])
        row = re.search(rf"^ *{size} +\d+ .*", text, re.MULTILINE)
        if not row:
            raise RunFailed(f"{tool} printed no result: {text}")
        return row[0].split()


def bandwidth(tool: str, size: int) -> dict[str, Run]:
    def run(rig: Rig) -> Figures:
        assert isinstance(rig, RdmaRig)
        return {"gbit_per_s": float(rig.perftest(tool, size, rig.moved // size, "-N")[3]) * MIB * 8e-9}
    return {tool: run}


def direct_list(op: str, target: float | None) -> Case:
    """perftest moves messages of a piece's size."""
    return Case("rdma", LIST, BANDWIDTH, bandwidth(f"ib_{op}_bw", PIECE), target,
                ["--op", op, "--direct", "--piece", PIECE], f"direct {op}s of 16 KiB pieces")


def send_latency(rig: Rig) -> Figures:
    assert isinstance(rig, RdmaRig)
    return {"p50_us": float(rig.perftest("ib_send_lat", 8, rig.messages // 2)[4])}


CASES = {
    "rdma-bandwidth": Case("rdma", MIB, BANDWIDTH, bandwidth("ib_write_bw", MIB), 0.9),
    "rdma-latency": Case("rdma", 8, LATENCY, {"ib_send_lat": send_latency}, 1.25),
    "direct-write": direct_list("write", 0.9),
    "direct-read": direct_list("read", None),
}

SPLITS: dict[str, list[str]] = {
    "fastest": [],
    "offload_first, budget 0": ["--mode", "offload_first", "--cpu-budget", "0"],
}


def print_splits(rig: Rig) -> None:
    print_head("rdma+tcp, 16 MiB, verified", "Gbit/s", "on rdma", "on tcp", "failovers")
    for mode, flags in SPLITS.items():
        row: Mapping[str, Any] = rig.headrace("throughput", "rdma+tcp", 16 * MIB, "--verify", *flags)
        carried = {rail["transport"]: rail["bytes"] for rail in row["rails"]}
        if carried.keys() != {"rdma", "tcp"}:
            raise RunFailed(f"rdma+tcp ran without one of its rails: {row['fallbacks']}")
        shares = [f"{carried[name] / MIB:.1f} MiB ({carried[name] / sum(carried.values()):.0%})"
                  for name in ("rdma", "tcp")]
        failovers = sum(rail["failovers"] for rail in row["rails"])
        print_row(mode, f"{row['gbit_per_s']:.2f}", *shares, str(failovers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, [*CASES, "splits"])
    add_run_flags(parser)
    arguments = parse_flags(parser)
    cpus = sorted(os.sched_getaffinity(0))
    if not TO or len(cpus) < 2:
        raise RunFailed("the comparison needs two cores, and an RDMA device's address in HEADRACE_RDMA_TO")

    rig = RdmaRig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
    if EMULATED:
        # With -R, perftest's client ignores --source_ip, so the route must choose the source for it.
        output(["ip", "route", "replace", TO, "dev", "a0", "src", FROM, "table", "10"])
        output(["ip", "rule", "add", "pref", "12", "iif", "lo", "from", "0.0.0.0/32", "to", TO,
                "lookup", "10"])
    print(f"From {FROM} to {TO}; medians of {arguments.pairs} turns of about {rig.seconds} s a side."
          + (" Soft-RoCE in an emulator: only the ratios mean anything." if EMULATED else ""))
    print_head(*HEADINGS)
    met = []
    chosen = arguments.cases or [*CASES, "splits"]
    for name in filter(CASES.__contains__, chosen):
        outcome = duel(rig, CASES[name], arguments.pairs)
        print_row(*outcome.cells())
        met.append(outcome.met())
    if "splits" in chosen:
        print_splits(rig)
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"rdma: {failure}")
