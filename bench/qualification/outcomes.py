"""How a step can end, and what the run's exit status then is."""
import enum
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .processes import Ending

TAIL_LINES = 60
LINE_LENGTH = 400
NOTHING_RAN = 77


class Outcome(str, enum.Enum):
    # It stays so in a report only if the host froze, or the run was killed.
    STARTED = "started"
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"
    # The run's time was up, it was interrupted, or the peer was lost.
    UNFINISHED = "unfinished"


FINDINGS = (Outcome.FAILED, Outcome.CRASHED, Outcome.HUNG)


@dataclass
class Result:
    step: str
    outcome: Outcome
    reason: str = ""
    host: str = ""
    ran_on: list[str] = field(default_factory=list)
    seconds: float = 0
    commands: list[str] = field(default_factory=list)
    figures_are: str = ""
    figures: list[dict[str, Any]] = field(default_factory=list)
    output: list[str] = field(default_factory=list)


def result_from(fields: Mapping[str, Any]) -> Result:
    """Reads one of the peer's. Throws KeyError, TypeError or ValueError if it is malformed."""
    return replace(Result(**fields), step=str(fields["step"]), outcome=Outcome(fields["outcome"]),
                   seconds=float(fields["seconds"]))


def tail_of(output: str, lines: int = TAIL_LINES) -> list[str]:
    return [line[:LINE_LENGTH] for line in output.strip().splitlines()[-lines:]]


def outcome_of(ending: Ending) -> tuple[Outcome, str]:
    """Gives the reason too."""
    if ending.status is None:
        return Outcome.HUNG, "it was stopped at its time limit"
    if ending.status < 0:
        return Outcome.CRASHED, f"signal {-ending.status}: {signal.strsignal(-ending.status)}"
    if ending.status == 0:
        return Outcome.PASSED, ""
    return Outcome.FAILED, "".join(tail_of(ending.output, 1)) or f"exit status {ending.status}"


def exit_status(results: Iterable[Result]) -> int:
    # `doctor` passes wherever it runs, so it does not count as having tried anything.
    outcomes = {result.outcome for result in results
                if (result.step, result.outcome) != ("doctor", Outcome.PASSED)}
    if outcomes.intersection(FINDINGS):
        return 1
    if outcomes & {Outcome.UNFINISHED, Outcome.STARTED}:
        return 3
    return 0 if Outcome.PASSED in outcomes else NOTHING_RAN
