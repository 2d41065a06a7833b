"""Measures headrace.DataLoader beside PyTorch's, from Python and on two cores, and prints Markdown.

A machine's speed drifts, so the sides take turns, each in a fresh process, and the result is the median of
the ratios within each turn. Memory is sampled in turns of its own, since sampling takes CPU time. It counts
the host's shared memory, so the host should be idle. The exit status is 1 if a target is missed.
"""
import argparse
import json
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from command_line import add_cases, parse_flags, whole_seconds
from harness import machine, positive, print_head, print_row, usable_cores
from peers import LIMIT_S, Figures, Rig, RunFailed, output

HERE = Path(__file__).parent
OURS, STOCK = "headrace", "torch.utils.data"
SAMPLE_EVERY_S = 0.02

LEAST_RATE_RATIO = {"vision": 5, "features": 60, "tokens": 15, "jpeg": 1.1, "uneven": 1.05}
MOST_CPU_RATIO = dict.fromkeys(("vision", "features", "tokens", "jpeg"), 1 / 3)

# Each turn has headrace's figures, and then the stock loader's.
Turns = Sequence[tuple[Figures, Figures]]


def mib_in(table: str, name: str) -> float:
    found = re.search(rf"(?m)^{name}: +(\d+) kB", table)
    return int(found[1]) / 1024 if found else 0


def host_shared_mib() -> float:
    return mib_in(Path("/proc/meminfo").read_text(), "Shmem")


def process_tree(pid: int) -> list[int]:
    children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for child in children.split() for member in process_tree(int(child)))]


def memory_mib(pid: int, shared_before: float) -> float:
    """Adds the proportional set sizes of a process tree, and the shared memory that none of it has mapped.

    A batch of the stock loader is mapped by nobody while its descriptor waits to be passed, and so may be a
    slot of headrace's. The growth of the host's shared memory counts both alike.
    """
    try:
        tables = [Path(f"/proc/{member}/smaps_rollup").read_text() for member in process_tree(pid)]
    except (FileNotFoundError, ProcessLookupError):
        return 0  # A thread or a process has just ended.
    unmapped = host_shared_mib() - shared_before - sum(mib_in(table, "Pss_Shmem") for table in tables)
    return sum(mib_in(table, "Pss") for table in tables) + max(unmapped, 0)


@dataclass(frozen=True)
class Bench:
    python: Path
    seconds: int

    def command(self, module: str, case: str) -> list[str]:
        return [str(word) for word in (self.python, HERE / "loader_turn.py", module, case, self.seconds)]

    def time(self, module: str, case: str) -> Figures:
        figures: Figures = json.loads(output(self.command(module, case)))
        return figures

    def weigh(self, module: str, case: str) -> Figures:
        command = self.command(module, case)
        shared_before, deadline = host_shared_mib(), time.monotonic() + LIMIT_S
        peak = sample = 0.0
        with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
            while not select.select([trainer.stdout], [], [], SAMPLE_EVERY_S)[0]:
                # The last sample is left out, since it may count the pages of an exiting worker twice.
                peak = max(peak, sample)
                sample = memory_mib(trainer.pid, shared_before)
                if time.monotonic() > deadline:
                    trainer.kill()
                    break
            trainer.communicate()
        if trainer.returncode != 0:
            raise RunFailed(f"{' '.join(command)}: it ended with status {trainer.returncode}")
        return {"memory_mib": peak}


def by_turns(run: Callable[[str, str], Figures], case: str, pairs: int) -> Turns:
    turns = []
    for number in range(pairs):
        # Neither side always goes first.
        figures = {module: run(module, case) for module in ((OURS, STOCK), (STOCK, OURS))[number % 2]}
        turns.append((figures[OURS], figures[STOCK]))
    return turns


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(case: str, title: str, key: str, turns: Turns, *, least: float | None = None,
           most: float | None = None) -> bool:
    ratios = [ours[key] / stock[key] for ours, stock in turns]
    ratio = median(ratios)
    met = (least is None or ratio >= least) and (most is None or ratio <= most)
    target = f"≥ {least:.3g}" if least else f"≤ {most:.3g}" if most else ""
    print_row(case, title, *(number_text(median(turn[side][key] for turn in turns)) for side in (0, 1)),
              number_text(ratio), f"{number_text(min(ratios))}-{number_text(max(ratios))}", target,
              target and ("met" if met else "MISSED"))
    return met


def run_case(bench: Bench, case: str, pairs: int, memory_pairs: int) -> bool:
    timed = by_turns(bench.time, case, pairs)
    return all([
        report(case, "batches a second", "batches_per_s", timed, least=LEAST_RATE_RATIO[case]),
        report(case, "trainer CPU for a batch, ms", "trainer_cpu_ms", timed, most=MOST_CPU_RATIO.get(case)),
        report(case, "time to the first batch, ms", "first_batch_ms", timed, most=1),
        report(case, "peak memory, MiB", "memory_mib", by_turns(bench.weigh, case, memory_pairs), most=1),
    ])


def versions(python: Path) -> str:
    script = ("import PIL, headrace, platform, torch; print(f'Python {platform.python_version()}, PyTorch "
              "{torch.__version__}, headrace {headrace.__version__}')")
    try:
        return output([python, "-c", script]).strip()
    except RunFailed as error:
        raise RunFailed("give --python a Python that has headrace, torch, numpy and Pillow "
                        f"({str(error).splitlines()[-1]})") from error


def parse_arguments() -> argparse.Namespace:
    names = list(LEAST_RATE_RATIO)
    parser = argparse.ArgumentParser(description=__doc__)
    add_cases(parser, names)
    parser.add_argument("--pairs", type=positive, default=5, help="timed turns for each case (5)")
    parser.add_argument("--memory-pairs", type=positive, default=1, help="turns that sample memory (1)")
    parser.add_argument("--seconds", type=whole_seconds, default=4, help="length of each run (4)")
    parser.add_argument("--python", type=Path, default=Path(sys.executable), metavar="PATH",
                        help="a Python with headrace, torch, numpy and Pillow (./dev installs one)")
    arguments = parse_flags(parser)
    arguments.cases = arguments.cases or names
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cpus = usable_cores()
    rig = Rig(Path(), Path(), cpus[0], cpus[-1], arguments.seconds)
    os.sched_setaffinity(0, {rig.server_cpu, rig.client_cpu})
    print(f"{machine(rig)}.\n{versions(arguments.python)}; two workers; medians of {arguments.pairs} turns "
          f"of {arguments.seconds} s a side. Memory is that of all the processes together.")
    print_head("case", "figure", "headrace", "stock", "median ratio", "spread", "target", "result")
    bench = Bench(arguments.python, arguments.seconds)
    met = [run_case(bench, case, arguments.pairs, arguments.memory_pairs) for case in arguments.cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"loader: {failure}")
