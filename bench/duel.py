"""headrace and its rivals take turns at one case, since a machine's speed drifts."""
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from harness import size_text
from peers import Figures, Rig

Run = Callable[[Rig], Figures]
OURS = "headrace"
HEADINGS = ("case", OURS, "against", "ratio", "spread", "target")


@dataclass(frozen=True)
class Metric:
    tool: str
    key: str
    unit: str
    scale: float = 1
    lower_is_better: bool = False


LATENCY = Metric("pingpong", "p50_us", "µs", lower_is_better=True)
RATE = Metric("throughput", "messages_per_s", "M messages/s", scale=1e-6)
BANDWIDTH = Metric("throughput", "gbit_per_s", "Gbit/s")


@dataclass(frozen=True)
class Case:
    transport: str
    size: int
    metric: Metric
    rivals: Mapping[str, Run]  # The ratio is to the one that does best.
    target: float | None = None
    flags: Sequence[object] = ()
    note: str = ""
    limits: Mapping[str, Run] = field(default_factory=dict)  # These take turns too, and are no rivals.

    def headrace(self, rig: Rig) -> Figures:
        return rig.headrace(self.metric.tool, self.transport, self.size, *self.flags)

    def title(self) -> str:
        kind = {LATENCY: "latency", RATE: "rate", BANDWIDTH: "stream"}[self.metric]
        title = f"`{self.transport.title()}`, {size_text(self.size)} {kind}"
        return f"{title}, {self.note}" if self.note else title


@dataclass(frozen=True)
class Outcome:
    case: Case
    turns: Mapping[str, Sequence[Figures]]

    def figure(self, side: str) -> float:
        return median(turn[self.case.metric.key] for turn in self.turns[side]) * self.case.metric.scale

    def ratios(self, side: str) -> list[float]:
        """Within each turn."""
        key = self.case.metric.key
        return [ours[key] / theirs[key] for ours, theirs in zip(self.turns[OURS], self.turns[side])]

    def best_rival(self) -> str:
        worst = max if self.case.metric.lower_is_better else min
        return worst(self.case.rivals, key=lambda rival: median(self.ratios(rival)))

    def ratio(self) -> float:
        return median(self.ratios(self.best_rival()))

    def spread(self) -> str:
        ratios = self.ratios(self.best_rival())
        return f"{min(ratios):.2f}-{max(ratios):.2f}"

    def met(self) -> bool:
        if self.case.target is None:
            return True
        if self.case.metric.lower_is_better:
            return self.ratio() <= self.case.target
        return self.ratio() >= self.case.target

    def cells(self) -> list[str]:
        """A row under `HEADINGS`."""
        case, rival = self.case, self.best_rival()
        bound = "≤" if case.metric.lower_is_better else "≥"
        target = "" if case.target is None else f"{bound} {case.target:g}"
        return [case.title(), f"{self.figure(OURS):.3g} {case.metric.unit}",
                f"{rival}: {self.figure(rival):.3g}", f"{self.ratio():.2f}", self.spread(),
                target if self.met() else f"{target}: **missed**"]


def duel(rig: Rig, case: Case, pairs: int) -> Outcome:
    # headrace runs in the middle, so that no rival is far from it in time.
    runs = [*case.rivals.items(), *case.limits.items()]
    runs.insert(len(runs) // 2, (OURS, case.headrace))
    turns: dict[str, list[Figures]] = {side: [] for side, _ in runs}
    for _ in range(pairs):
        for side, run in runs:
            turns[side].append(run(rig))
        runs.reverse()  # No side always goes first.
    return Outcome(case, turns)
