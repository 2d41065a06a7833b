"""Latency and throughput at every power of two from 8 B to 256 MiB, beside UCX and the machine's limits."""
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cases import limit, ucx
from duel import BANDWIDTH, LATENCY, OURS, Case, Metric, Outcome, Run, duel
from harness import size_text
from peers import Rig
from plot import Panel, draw_against_size

SIZES = [1 << power for power in range(3, 29)]
COLUMNS = [(transport, metric) for metric in (LATENCY, BANDWIDTH) for transport in ("tcp", "shm")]
HEADINGS = ("size", *(f"`{transport.title()}` {'latency' if metric is LATENCY else 'stream'}"
                      for transport, metric in COLUMNS))


def limits(transport: str, metric: Metric, size: int) -> Mapping[str, Run]:
    if transport == "tcp":
        return {"bare sockets": limit("socket-latency" if metric is LATENCY else "socket-steps", size)}
    return {} if metric is LATENCY else {"memcpy": limit("memcpy", size)}


def sweep(rig: Rig, sizes: Sequence[int], pairs: int) -> Iterator[list[Outcome]]:
    """For each size, an outcome for each of `COLUMNS`."""
    for size in sizes:
        yield [duel(rig, Case(transport, size, metric, ucx(transport, size, metric), 1,
                              limits=limits(transport, metric, size)), pairs)
               for transport, metric in COLUMNS]


def cells(row: Sequence[Outcome]) -> list[str]:
    """A row under `HEADINGS`, in bold where headrace is behind."""
    def cell(outcome: Outcome) -> str:
        ratio = f"{outcome.ratio():.2f}" if outcome.ratio() < 10 else f"{outcome.ratio():.0f}"
        return f"{ratio if outcome.met() else f'**{ratio}**'} ({outcome.spread()})"

    return [size_text(row[0].case.size), *map(cell, row)]


def draw(rows: Sequence[Sequence[Outcome]], folder: Path) -> list[Path]:
    def panel(column: Sequence[Outcome]) -> Panel:
        lines = {OURS: [outcome.figure(OURS) for outcome in column],
                 "UCX at its best": [outcome.figure(outcome.best_rival()) for outcome in column]}
        lines |= {name: [outcome.figure(name) for outcome in column] for name in column[0].case.limits}
        return Panel(column[0].case.transport.title(), lines)

    columns = list(zip(*rows))
    sizes = [outcome.case.size for outcome in columns[0]]
    plots = {folder / "latency.svg": (LATENCY, "half a round trip, µs"),
             folder / "throughput.svg": (BANDWIDTH, "Gbit/s")}
    for path, (metric, label) in plots.items():
        draw_against_size([panel(column) for column in columns if column[0].case.metric is metric], sizes,
                          label, path)
    return list(plots)
