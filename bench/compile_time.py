"""Times the compiler on a user's file that names Tcp, with and without separate compilation."""
import argparse
import resource
import sys
from pathlib import Path
from statistics import median

from harness import positive, print_head, print_row
from peers import RunFailed, output

ROOT = Path(__file__).resolve().parent.parent
SEPARATE = "-DHEADRACE_SEPARATE_COMPILATION"
MOST_SECONDS = 5
# Each file with its flags, and whether the target applies to it.
FILES = {
    "examples/hello.cpp, with headrace::separate": (("examples/hello.cpp", SEPARATE), True),
    "the library's file, once for each target": (("include/headrace/separate.cpp", SEPARATE,
                                                  "-DHEADRACE_WITH_TCP"), False),
    "examples/hello.cpp, with the headers alone": (("examples/hello.cpp",), True),
}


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
    arguments = parser.parse_args()
    print_head("file, at -O2", "CPU seconds", "target")
    met = True
    for name, (command, has_target) in FILES.items():
        seconds = median(cpu_seconds(arguments.compiler, *command) for _ in range(arguments.runs))
        missed = has_target and seconds >= MOST_SECONDS
        target = f"< {MOST_SECONDS}" if has_target else ""
        print_row(name, f"{seconds:.1f}", f"{target}: **missed**" if missed else target)
        met &= not missed
    return 0 if met else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(f"compile_time: {failure}")
