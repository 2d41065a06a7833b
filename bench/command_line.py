"""Flags as people type them: in any letter case, and with units for times."""
import argparse
import re
import sys
from collections.abc import Collection

TIME_UNITS = {"": 1, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The names of flags may be in any case. A value that may be too has `type=str.lower`."""
    parts = (word.partition("=") for word in sys.argv[1:])
    return parser.parse_args([(name.lower() if name.startswith("--") else name) + sign + value
                              for name, sign, value in parts])


def add_cases(parser: argparse.ArgumentParser, names: Collection[str], help: str | None = None) -> None:
    """Without `help`, it says that naming no case runs them all."""
    def case(text: str) -> str:
        if text.lower() not in names:
            raise argparse.ArgumentTypeError(f"there is no case {text}; the cases are {', '.join(names)}")
        return text.lower()

    parser.add_argument("cases", nargs="*", type=case, metavar="CASE",
                        help=help or f"{', '.join(names)}; the default is all")


def time_in_seconds(text: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(\D*)", text.strip().lower())
    if not match or match[2] not in TIME_UNITS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2, 0.5s, 100ms or 1min")
    return float(match[1]) * TIME_UNITS[match[2]]


def whole_seconds(text: str) -> int:
    seconds = time_in_seconds(text)
    if seconds < 1 or seconds % 1 != 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not 1 or more whole seconds, which the tools that are "
                                         "compared with need")
    return int(seconds)
