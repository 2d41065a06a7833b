"""Measures the DPDK transport on memif, on af_packet through a bridge and in the simulator, and prints a
Markdown table.

A ratio is the median of pairs that take turns on the same two cores. Any other target must hold in the worst
run. The exit status is 1 if a target is missed. `./dev bench dpdk` installs and builds what this needs.
"""
import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from statistics import median

import testpmd
from command_line import add_cases, parse_flags
from harness import add_run_flags, machine, print_head, usable_cores
from hosts import Event, bridge_counts, change, enter_rig, headrace, on_bridge
from peers import MIB, Figures, Rig, RunFailed, output
from rows import Row, Rows, limit_row, print_rows, ratio_row, row_of_ratios, spread, take_turns

CONTROLLERS = ("swift", "cubic")
ETHERNET_HEADER = 14
TURNS_IN_A_RUN = 5


def forwarder_rate(rig: Rig, mtu: int) -> float:
    """The ring and the burst are those that a rail sends with."""
    slot = (mtu + ETHERNET_HEADER + 63) // 64 * 64
    ring = 1 << (MIB // slot).bit_length()
    burst = min(32, ceil(MIB / 16 / slot))
    figures = json.loads(output([rig.programs / "memif_forwarder", MIB, mtu, ring, burst, rig.seconds,
                                 rig.server_cpu, rig.client_cpu]))
    return float(figures["gbit_per_s"])


def memif_rate(rig: Rig, mtu: int) -> float:
    return rig.headrace("throughput", "dpdk", MIB, "--dpdk-mtu", mtu)["gbit_per_s"]


def bandwidth(mtu: int, rig: Rig, pairs: int) -> Rows:
    # A virtual machine's cores may share a cache at times only, which changes both rates threefold. So turns
    # are short and many, and the best and the worst of them are compared too.
    brief = replace(rig, seconds=rig.seconds / TURNS_IN_A_RUN)
    ours, theirs = take_turns(pairs * TURNS_IN_A_RUN, partial(memif_rate, brief, mtu),
                              partial(forwarder_rate, brief, mtu))
    yield row_of_ratios(f"memif, MTU {mtu}, 1 MiB: goodput against a bare forwarder's", 0.8, ours, theirs)
    yield row_of_ratios("the same, the best fifth of each side's turns", 0.8, sorted(ours)[-pairs:],
                        sorted(theirs)[-pairs:])
    yield row_of_ratios("the same, the worst fifth", 0.8, sorted(ours)[:pairs], sorted(theirs)[:pairs])


def beside_testpmd(mtu: int, rig: Rig, pairs: int) -> Rows:
    frame = mtu + ETHERNET_HEADER
    setting = testpmd.best_setting(rig, frame)
    row = ratio_row(pairs, f"memif, MTU {mtu}, 1 MiB: goodput against testpmd's whole frames", 0,
                    partial(memif_rate, rig, mtu), partial(testpmd.rate, rig, frame, setting, rig.seconds))
    # It has no target, since testpmd neither reads a source nor fills a destination.
    yield Row(row.case, f"{row.measured} ({setting})", "", None)


def latency(rig: Rig, pairs: int) -> Rows:
    yield ratio_row(pairs, "memif, 8 B: median latency against sockperf's, spinning on loopback TCP", 0.4,
                    lambda: rig.headrace("pingpong", "dpdk", 8)["p50_us"],
                    lambda: rig.sockperf()["p50_us"], "µs", at_most=True)


def bridged_goodput(rig: Rig, controller: str, percent: int, dropped_percents: list[float]) -> float:
    change(f"lose {percent}")
    figures = headrace(rig, f"throughput --dpdk-congestion {controller}", MIB, [0],
                       transport=on_bridge("dpdk")).figures
    seen, dropped = bridge_counts()
    if seen * 1500 < figures["messages"] * MIB or abs(100 * dropped / seen - percent) > 0.2:
        raise RunFailed(f"the bridge was to drop {percent}% of the frames, and dropped {dropped} of {seen}")
    dropped_percents.append(100 * dropped / seen)
    return float(figures["gbit_per_s"])


def loss(rig: Rig, pairs: int) -> Rows:
    rows = []
    for controller in CONTROLLERS:
        dropped: list[float] = []
        row = ratio_row(pairs, f"af_packet, 1 MiB, verified, {controller}: 1% loss each way against none",
                        0.8, partial(bridged_goodput, rig, controller, 1, dropped),
                        partial(bridged_goodput, rig, controller, 0, []))
        rows.append(replace(row, measured=f"{row.measured}; {spread(dropped, 2)}% dropped"))
    # The target is for the better controller.
    one_met = any(row.met for row in rows)
    for row in rows:
        yield replace(row, target="", met=None) if one_met and not row.met else row


def incast(rig: Rig, pairs: int) -> Rows:
    seeds = [map(json.loads, output([rig.programs / "incast", seed + 1]).splitlines())
             for seed in range(pairs)]
    for runs in zip(*seeds):
        worst = {key: min(run[key] for run in runs) for key in runs[0]}
        yield Row(f"simulated incast, 32 senders into 10 Gbit/s, {worst['buffer_kib']} KiB buffer, "
                  f"{worst['controller']}, {'cold' if worst['cold'] else 'after a first exchange'}",
                  f"20-60 ms: use {worst['use']:.3f} (payload alone {worst['goodput']:.3f}), fairness "
                  f"{worst['fairness']:.3f}; before that {worst['onset_use']:.3f} and "
                  f"{worst['onset_fairness']:.3f}; up to {max(run['overflows'] for run in runs):,} drops",
                  "≥ 0.9, ≥ 0.95", worst["use"] >= 0.9 and worst["fairness"] >= 0.95)


def cut(rig: Rig, pairs: int) -> Rows:
    runs = []
    for _ in range(pairs):
        change("lose 0")
        run = headrace(rig, "throughput", MIB, [0], events=[Event(rig.seconds / 3, "lose 100")],
                       transport=on_bridge("dpdk+tcp"))
        dpdk, _ = run.figures["rails"]
        if dpdk["bytes"] == 0 or dpdk["failovers"] == 0:
            raise RunFailed(f"the DPDK rail was to carry payload and then fail over: {dpdk}")
        runs.append(run)
    case = "dpdk+tcp, 1 MiB, the DPDK link is black-holed"
    after = median(sample.gbit_per_s[1] for run in runs for sample in run.samples
                   if sample.start_s > run.events_s[0])
    # A lost, repeated or damaged message would have failed the run.
    yield Row(f"{case}: lost", f"none of {sum(run.figures['messages'] for run in runs):,}; then {after:.2f} "
                               "Gbit/s on TCP's 4 Gbit/s rail", "none", after > 0)
    yield limit_row(f"{case}: longest stall", [run.figures["max_stall_ms"] for run in runs], 200, "ms", 0, "")


def idle(rig: Rig, pairs: int) -> Rows:
    change("lose 0")
    links: dict[str, Callable[[], Figures]] = {
        "memif": lambda: rig.headrace("footprint", "dpdk", MIB),
        "af_packet": lambda: headrace(rig, "footprint", MIB, [0], transport=on_bridge("dpdk")).figures}
    for link, run in links.items():
        percents = [run()["idle_cpu_percent"] for _ in range(pairs)]
        yield Row(f"{link}: a node that waits for a second after a stream",
                  f"{max(percents):.2f}% of a core ({spread(percents, 2)})", "", None)


CASES: dict[str, Callable[[Rig, int], Rows]] = {
    "bandwidth-1500": partial(bandwidth, 1500), "bandwidth-9000": partial(bandwidth, 9000),
    "testpmd-1500": partial(beside_testpmd, 1500), "testpmd-9000": partial(beside_testpmd, 9000),
    "latency": latency, "loss": loss, "incast": incast, "cut": cut, "idle": idle}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, CASES)
    add_run_flags(parser, pairs_help="pairs, runs or seeds for each row")
    return parse_flags(parser)


def main() -> int:
    arguments = parse_arguments()
    cpus = usable_cores()
    enter_rig()
    change("bridge")
    rig = Rig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
    print(f"{machine(rig)}; {arguments.pairs} pairs or runs of about {rig.seconds} s. "
          "Ratios are medians and the rest worst runs, with the range in brackets.")
    print_head("case", "measured", "target", "result")
    met = [print_rows(name, CASES[name](rig, arguments.pairs)) for name in arguments.cases or CASES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"dpdk: {failure}")
