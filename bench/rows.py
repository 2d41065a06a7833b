"""Rows of a table of targets: what was measured, and whether it is enough."""
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import TypeVar

from harness import print_row
from peers import RunFailed


@dataclass(frozen=True)
class Row:
    case: str
    measured: str
    target: str
    met: bool | None


Rows = Iterator[Row]
Measured = TypeVar("Measured")


def spread(values: Sequence[float], decimals: int) -> str:
    return f"{min(values):.{decimals}f}-{max(values):.{decimals}f}"


def take_turns(pairs: int, *sides: Callable[[], Measured]) -> list[list[Measured]]:
    """Gives each side's results, in the order of the sides."""
    results: list[list[Measured]] = [[] for _ in sides]
    order = list(zip(results, sides))
    for _ in range(pairs):
        for own, run in order:
            own.append(run())
        order.reverse()  # No side always goes first.
    return results


def ratio_row(pairs: int, case: str, target: float, ours: Callable[[], float], theirs: Callable[[], float],
              unit: str = "Gbit/s", at_most: bool = False) -> Row:
    mine, others = take_turns(pairs, ours, theirs)
    return row_of_ratios(case, target, mine, others, unit, at_most)


def row_of_ratios(case: str, target: float, mine: Sequence[float], others: Sequence[float],
                  unit: str = "Gbit/s", at_most: bool = False) -> Row:
    ratios = [one / other for one, other in zip(mine, others)]
    ratio = median(ratios)
    return Row(case, f"{ratio:.3f} ({spread(ratios, 3)}): {median(mine):.2f} against "
                     f"{median(others):.2f} {unit}", f"{'≤' if at_most else '≥'} {target:g}",
               ratio <= target if at_most else ratio >= target)


def limit_row(case: str, values: Sequence[float], limit: float, unit: str, decimals: int, note: str) -> Row:
    worst = "never" if max(values) == inf else f"{max(values):.{decimals}f} {unit}"
    return Row(case, f"{worst} ({spread(values, decimals)}){note}", f"≤ {limit:g} {unit}",
               max(values) <= limit)


def print_rows(name: str, rows: Rows) -> bool:
    """Prints a case's rows as they are measured. False if it misses a target, or cannot be run."""
    met = True
    try:
        for row in rows:
            print_row(row.case, row.measured, row.target, {True: "met", False: "MISSED", None: ""}[row.met])
            met = met and row.met is not False
    except RunFailed as failure:
        print_row(name, f"failed: {' '.join(str(failure).split())}", "", "MISSED")
        return False
    return met
