"""Measures this checkout beside another revision, on Shm and Tcp: 8 B latency, 64 B rate and a 1 MiB stream.

The two builds' tools take turns, as in compare.py. Then callgrind counts the instructions of one message at
both ends, which a busy machine does not disturb. The exit status is 1 if a timed case is slower than 0.97 of
the other revision. `./dev bench against` installs and builds what this needs.
"""
import argparse
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

from command_line import parse_flags
from duel import BANDWIDTH, HEADINGS, LATENCY, RATE, Case, duel
from harness import add_run_flags, isolate, machine, print_head, print_row
from peers import MIB, Figures, Rig, RunFailed, output

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build-against"
LEAST_SPEED = 0.97
CASES = [Case(transport, size, metric, {}) for transport in ("shm", "tcp")
         for size, metric in ((8, LATENCY), (64, RATE), (MIB, BANDWIDTH))]
# For the counts: how many messages are posted together, and how many such bursts are measured.
BURSTS = {LATENCY: (1, 4000), RATE: (256, 200), BANDWIDTH: (8, 20)}
# The programs of instructions/CMakeLists.txt.
FORMS = {"header_only": "headers alone", "separate": "`headrace::separate`"}


def build(source: Path, folder: Path, targets: list[str], *options: str) -> None:
    """Uses the flags of the default preset, so that both sides are compiled alike."""
    print(f"against: building {' and '.join(targets)} in {folder}", file=sys.stderr)
    compiler = cached(ROOT / "build", "CMAKE_CXX_COMPILER")
    output(["cmake", "-S", source, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release",
            "-DCMAKE_CXX_FLAGS_RELEASE=-O2", f"-DCMAKE_CXX_COMPILER={compiler}",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which('ccache') or ''}", *options])
    jobs = os.environ.get("JOBS", str(len(os.sched_getaffinity(0))))
    made = subprocess.run(["cmake", "--build", folder, "-j", jobs, "--target", *targets], stdout=sys.stderr)
    if made.returncode:
        raise RunFailed(f"could not build {source}")


def cached(tree: Path, name: str) -> str:
    found = re.search(f"^{name}:\\w+=(.*)$", (tree / "CMakeCache.txt").read_text(), re.MULTILINE)
    if not found:
        raise RunFailed(f"{tree}/CMakeCache.txt has no {name}")
    return found[1]


def built_tree(other: str) -> Path:
    """Gives a build folder that has the tools of `other`. A folder that the user names is only read."""
    if (Path(other) / "CMakeCache.txt").exists():
        return Path(other).resolve()
    try:
        commit = output(["git", "-C", ROOT, "rev-parse", "--verify", "--short", f"{other}^0"]).strip()
    except RunFailed as error:
        raise RunFailed(f"'{other}' is neither a build folder nor a revision") from error
    source = WORK / commit
    if not source.exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], stdout=subprocess.PIPE, check=True)
        # An interrupted run must not leave half of the files under the final name.
        partial = source.with_suffix(".partial")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(partial)
        partial.rename(source)
    build(source, source / "build", ["pingpong", "throughput"], "-DHEADRACE_BUILD_TESTS=OFF",
          "-DHEADRACE_BUILD_EXAMPLES=OFF", "-DHEADRACE_BUILD_BENCH=ON")
    return source / "build"


def with_rival(case: Case, name: str, programs: Path) -> Case:
    def rival(rig: Rig) -> Figures:
        return case.headrace(replace(rig, programs=programs))

    target = round(1 / LEAST_SPEED, 2) if case.metric.lower_is_better else LEAST_SPEED
    return replace(case, rivals={name: rival}, target=target)


def instructions(program: Path, case: Case) -> float:
    burst, bursts = BURSTS[case.metric]
    counts = program.with_suffix(".callgrind")
    output(["valgrind", "--tool=callgrind", "--toggle-collect=*measured_bursts*",
            f"--callgrind-out-file={counts}", program, case.transport, case.size, burst, bursts])
    total = re.search(r"^totals: ([1-9]\d*)", counts.read_text(), re.MULTILINE)
    if not total:
        raise RunFailed(f"callgrind counted nothing in {program}")
    return int(total[1]) / (burst * bursts)


def print_counts(name: str, other_source: Path) -> None:
    folders = []
    for source in (ROOT, other_source):
        folders.append(WORK / "instructions" / "-".join(source.parts[1:]))
        build(ROOT / "bench/instructions", folders[-1], list(FORMS), f"-DHEADRACE_SOURCE={source}")
    print_head("instructions a message", "built with", "this checkout", name, "ratio")
    for case in CASES:
        for program, form in FORMS.items():
            ours, theirs = (instructions(folder / program, case) for folder in folders)
            print_row(case.title(), form, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", metavar="REVISION",
                        help="a Git revision, or a build folder that already has pingpong and throughput")
    add_run_flags(parser, pairs=9, seconds=1)
    parser.add_argument("--only", type=str.lower, choices=("times", "counts"),
                        help="leave out the other table")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parse_flags(parser)
    cpus = isolate(arguments.in_namespace)
    tree = built_tree(arguments.other)

    met = True
    if arguments.only != "counts":
        rig = Rig(arguments.programs, Path(), cpus[0], cpus[1], arguments.seconds)
        print(f"{machine(rig)}; loopback under reno;",
              f"medians of {arguments.pairs} turns of {rig.seconds} s a side.")
        print_head(*HEADINGS)
        for case in CASES:
            outcome = duel(rig, with_rival(case, arguments.other, tree / "bench"), arguments.pairs)
            print_row(*outcome.cells())
            met &= outcome.met()
    if arguments.only != "times":
        print_counts(arguments.other, Path(cached(tree, "CMAKE_HOME_DIRECTORY")))
    return 0 if met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"against: {failure}")
