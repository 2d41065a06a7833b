"""Times the compiler on a user's file with a node and a loader, with and without headrace::separate."""
import argparse
import resource
import sys
from pathlib import Path
from statistics import median

from command_line import parse_flags
from harness import positive, print_head, print_row
from peers import RunFailed, output

ROOT = Path(__file__).resolve().parent.parent
SEPARATE = "-DHEADRACE_SEPARATE_COMPILATION"
USER_FILE = "bench/user_file.cpp"
MOST_SHARE = 1 / 6
# What headrace::separate compiles for that file, and the flags that CMake gives it.
LIBRARY_FLAGS = (SEPARATE, "-fPIC", "-fno-semantic-interposition")
PARTS = ("channel", "feed", "tcp")


def cpu_seconds(compiler: str, file: str, *flags: str) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    output([compiler, "-std=c++20", "-O2", f"-I{ROOT / 'include'}", *flags, "-c", ROOT / file,
            "-o", "/dev/null"])
    return used() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="g++", help="the compiler to time (g++)")
    parser.add_argument("--runs", type=positive, default=3, help="of which the median counts (3)")
    arguments = parse_flags(parser)

    def timed(file: str, *flags: str) -> float:
        return median(cpu_seconds(arguments.compiler, file, *flags) for _ in range(arguments.runs))

    print_head("file, at -O2", "CPU seconds", "of the first row", "target")
    alone = timed(USER_FILE)
    print_row("A user's file with a node and a loader, with the headers alone", f"{alone:.1f}", "", "")
    separate = timed(USER_FILE, SEPARATE)
    met = separate <= alone * MOST_SHARE
    print_row("The same, with headrace::separate", f"{separate:.1f}", f"{separate / alone:.3f}",
              f"≤ {MOST_SHARE:.3f}{'' if met else ': **missed**'}")
    library = sum(timed(f"include/headrace/separate/{part}.cpp", *LIBRARY_FLAGS) for part in PARTS)
    print_row("The library, once for a whole build", f"{library:.1f}", f"{library / alone:.3f}", "")
    return 0 if met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(f"compile_time: {failure}")
