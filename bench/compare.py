"""Measures headrace beside the tools a user would pick instead, and writes Markdown tables and plots.

A machine's speed drifts, so the sides take turns, and the result is the median of a ratio for each turn.
All run in a network namespace of their own under reno, since BBR's pacing halves loopback speed. The exit
status is 1 if a target is missed. `./dev bench` installs and builds what this needs.
"""
import argparse
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import sweep
from cases import CASES
from command_line import add_cases, parse_flags
from duel import BANDWIDTH, HEADINGS, OURS, Outcome, duel
from harness import add_run_flags, isolate, machine, size_text, table_head, table_row
from peers import MIB, PeerMissing, Rig, RunFailed

ROOT = Path(__file__).resolve().parent.parent
FOOTPRINT = "footprint"
SWEEP = "sweep"

MOST_IDLE_CPU_PERCENT = 1
# A queue may still reach its full size after the warm-up. A cost per message would pass these by far.
MOST_ALLOCATIONS_PER_MESSAGE = 0.001
MOST_GROWTH_KIB = 1024


@dataclass
class Report:
    """Prints tables as they grow, and keeps them by name."""
    tables: dict[str, list[str]] = field(default_factory=dict)
    plots: list[Path] = field(default_factory=list)
    met: bool = True

    def add(self, table: str, headings: Sequence[str], cells: Sequence[str], met: bool = True) -> None:
        if table not in self.tables:
            self.tables[table] = [table_head(*headings)]
            print(f"\n{table_head(*headings)}")
        self.tables[table].append(table_row(*cells))
        print(table_row(*cells), flush=True)
        self.met &= met

    def text(self) -> str:
        return "\n\n".join([*("\n".join(lines) for lines in self.tables.values()),
                            *(f"![{plot.stem}]({plot.name})" for plot in self.plots)])

    def put_into(self, page: str) -> str:
        """Replaces each table that the page has between `<!-- NAME -->` and `<!-- end -->`."""
        for name, lines in self.tables.items():
            found = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
            if not found:
                raise RunFailed(f"the page has no place for the table '{name}'")
            page = page[:found.start(1)] + "\n".join(lines) + "\n" + page[found.end(1):]
        return page


def add_cpu(report: Report, outcome: Outcome) -> None:
    def cost(side: str) -> str:
        return " + ".join(f"{median(turn[f'{end}_cpu_s_per_gb'] for turn in outcome.turns[side]):.3f}"
                          for end in ("sender", "receiver"))

    others = "; ".join(f"{rival} {cost(rival)}" for rival in outcome.case.rivals)
    report.add("cpu", ("CPU s/GB, sender + receiver", OURS, "others"),
               (outcome.case.title(), cost(OURS), others))


def compare(report: Report, rig: Rig, names: Sequence[str], pairs: int) -> None:
    outcomes = []
    for name in names:
        try:
            outcomes.append(duel(rig, CASES[name], pairs))
            report.add("targets", HEADINGS, outcomes[-1].cells(), outcomes[-1].met())
        except PeerMissing as missing:
            report.add("targets", HEADINGS, (CASES[name].title(), "", f"skipped: {missing}", "", "", ""))
    for outcome in outcomes:
        case = outcome.case
        if case.metric is BANDWIDTH and case.size == MIB and "alone" not in case.rivals:
            add_cpu(report, outcome)


def footprint(report: Report, rig: Rig, transport: str, size: int) -> None:
    figures = rig.headrace("footprint", transport, size)
    met = (figures["idle_cpu_percent"] < MOST_IDLE_CPU_PERCENT
           and figures["allocations_per_message"] <= MOST_ALLOCATIONS_PER_MESSAGE
           and figures["resident_growth_kib"] <= MOST_GROWTH_KIB)
    report.add(FOOTPRINT, ("stream", "an idle wait, of a core", "allocations", "resident growth"),
               (f"`{transport.title()}`, {size_text(size)}{'' if met else ': **missed**'}",
                f"{figures['idle_cpu_percent']:.2f}%",
                f"{figures['allocations']:.0f} in {figures['messages']:,} messages",
                f"{figures['resident_growth_kib']:.0f} KiB"), met)


def sweep_sizes(report: Report, rig: Rig, pairs: int, folder: Path) -> None:
    rows = []
    try:
        for row in sweep.sweep(replace(rig, seconds=rig.seconds / 10), sweep.SIZES, pairs):
            report.add(SWEEP, sweep.HEADINGS, sweep.cells(row), all(outcome.met() for outcome in row))
            rows.append(row)
    except PeerMissing as missing:
        print(f"\nThe sweep is skipped: {missing}")
        return
    report.plots += sweep.draw(rows, folder)


def parse_arguments() -> argparse.Namespace:
    names = [*CASES, FOOTPRINT, SWEEP]
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, names)
    add_run_flags(parser, seconds=1, seconds_help="length of each run; the sweep's are a tenth of it")
    parser.add_argument("--ucx", type=Path, default=Path("/usr/bin/ucx_perftest"), metavar="FILE",
                        help="the ucx_perftest to run")
    parser.add_argument("--output", type=Path, default=ROOT / "build/results", metavar="DIR",
                        help="where the tables and plots go (build/results)")
    parser.add_argument("--publish", action="store_true", help="also put them into docs/performance.md")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parse_flags(parser)
    arguments.cases = arguments.cases or names
    if arguments.publish and len(CASES.keys() & arguments.cases) not in (0, len(CASES)):
        parser.error(f"--publish replaces whole tables, so name no case but {FOOTPRINT} or {SWEEP}")
    if arguments.publish and arguments.pairs < 5:
        parser.error("--publish needs five pairs or more")
    if arguments.publish and not arguments.ucx.exists():
        parser.error(f"--publish needs UCX, and there is no {arguments.ucx}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cpus = isolate(arguments.in_namespace)
    rig = Rig(arguments.programs, arguments.ucx, cpus[0], cpus[1], arguments.seconds)
    arguments.output.mkdir(parents=True, exist_ok=True)
    method = (f"{machine(rig)}; loopback under reno; medians of {arguments.pairs} turns of about "
              f"{rig.seconds} s a side, and a tenth of that in the sweep. No sender rewrites the payload, "
              "and no receiver reads it. UCX's CPU time is taken to be a core at each end.")
    print(method)

    report = Report()
    compare(report, rig, [name for name in arguments.cases if name in CASES], arguments.pairs)
    if FOOTPRINT in arguments.cases:
        for transport, size in ((transport, size) for transport in ("tcp", "shm") for size in (64, MIB)):
            footprint(report, rig, transport, size)
    if SWEEP in arguments.cases:
        sweep_sizes(report, rig, arguments.pairs, arguments.output)

    (arguments.output / "results.md").write_text(f"{method}\n\n{report.text()}\n")
    print(f"\nThe results are in {arguments.output}")
    if arguments.publish:
        page = ROOT / "docs/performance.md"
        page.write_text(report.put_into(page.read_text()))
        for plot in report.plots:
            shutil.copy(plot, page.parent)
    return 0 if report.met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"compare: {failure}")
