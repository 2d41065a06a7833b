"""Runs steps one after another, each within its own limit and what is left of the budgets."""
import re
import sys
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from . import processes
from .devices import Device, Nature, least_real
from .outcomes import NOTHING_RAN, Outcome, Result, outcome_of, tail_of
from .plan import Fault, Impossible, Program, Step, Transfer
from .report import Report
from .server import Server
from .transfers import Dialler, nics_in
from .wire import PeerLost

# With the time that it takes to start and to stop a step that hangs, this keeps within ten minutes.
GPU_BUDGET_S = 560


@dataclass
class Budget:
    """The time for the whole run, and for its GPU part. The caller reads the clock."""
    deadline: float
    gpu_left_s: float = GPU_BUDGET_S

    def left_s(self, part: str, now: float) -> float:
        return min(self.deadline - now, self.gpu_left_s) if part == "gpu" else self.deadline - now

    def spend(self, part: str, seconds: float) -> None:
        if part == "gpu":
            self.gpu_left_s -= seconds


def meaning_of_figures(step: Step, one_machine: bool) -> str:
    nature = least_real(device.nature for device in step.devices)
    if nature in (Nature.SOFTWARE, Nature.STAND_IN):
        return f"costs of a {nature.value}, and no speeds of hardware"
    if nature == Nature.UNKNOWN:
        return "from a device that is not known to be hardware"
    assert isinstance(step.action, Transfer)
    if "--verify" in step.action.flags:
        return "slowed by the check of every byte"
    return "speeds within one machine" if one_machine else "speeds between two machines"


def labels_of(devices: Iterable[Device]) -> list[str]:
    return list(dict.fromkeys(device.label() for device in devices))


def programs_for(action: Transfer | Program) -> list[str]:
    if isinstance(action, Program):
        return [action.name]
    return [action.near.tool, *(["queue_pair_fault"] if action.fault == Fault.QUEUE_PAIRS_FAIL else [])]


def judge_program(ending: processes.Ending, result: Result) -> None:
    result.outcome, result.reason = outcome_of(ending)
    skips = list(dict.fromkeys(re.findall(r"^SKIPPED: .*", ending.output, re.MULTILINE)))
    totals = re.search(r"All tests passed \((\d+) assertions? in (\d+) test cases?\)", ending.output)
    if totals:
        result.figures = [{"assertions": int(totals[1]), "cases": int(totals[2]), "skipped": len(skips)}]
    if ending.status == NOTHING_RAN and totals:
        result.outcome, result.reason = Outcome.PASSED, f"{len(skips)} skipped"
    elif ending.status == NOTHING_RAN:
        result.outcome, result.reason = Outcome.SKIPPED, " ".join(skips).removeprefix("SKIPPED: ")
    elif result.outcome == Outcome.FAILED:
        result.reason = "".join(re.findall(r"^test cases: .*", ending.output, re.MULTILINE)) or result.reason
    if result.outcome == Outcome.PASSED and totals:
        result.output = skips
    else:
        # A suite has many cases, and the first to fail often explains the rest.
        lines = tail_of(ending.output, sys.maxsize)
        result.output = lines if len(lines) <= 400 else [*lines[:150], "[lines left out]", *lines[-250:]]


@dataclass
class Runner:
    dialler: Dialler
    report: Report
    budget: Budget
    parts: Collection[str]
    step_limit_s: float | None

    def run(self, steps: Iterable[Step], server: Server, one_machine: bool = True) -> None:
        """If the peer is lost, it records the steps that are left and throws."""
        waiting = [step for step in steps if step.part() in (*self.parts, "doctor")]
        try:
            while waiting:
                self._run(waiting.pop(0), server, one_machine)
        except PeerLost:
            for step in waiting:
                self.report.add(Result(step.name, Outcome.UNFINISHED, "the peer was lost"))
            raise

    def _run(self, step: Step, server: Server, one_machine: bool) -> None:
        result = Result(step.name, Outcome.STARTED, ran_on=labels_of(step.devices))
        began = time.monotonic()
        left_s = self.budget.left_s(step.part(), began)
        limit_s = self.step_limit_s or step.limit_s
        with self.report.running(result):
            if isinstance(step.action, Impossible):
                result.outcome, result.reason = Outcome.SKIPPED, step.action.reason
            elif missing := set(programs_for(step.action)) - self.dialler.programs.paths.keys():
                result.outcome, result.reason = Outcome.SKIPPED, f"this build has no {' or '.join(missing)}"
            elif left_s <= 0:
                result.outcome, result.reason = Outcome.UNFINISHED, "the time was up"
            else:
                self._act(step.action, server, began + min(limit_s, left_s), result)
            result.seconds = round(time.monotonic() - began, 2)
            self.budget.spend(step.part(), result.seconds)
            if result.outcome == Outcome.HUNG and left_s < min(limit_s, result.seconds + 0.01):
                result.outcome, result.reason = Outcome.UNFINISHED, "the time was up while it ran"
            if isinstance(step.action, Transfer) and result.figures:
                result.figures_are = meaning_of_figures(step, one_machine)
                if one_machine:
                    used = nics_in(result.figures)
                    result.ran_on = labels_of(each for each in step.devices
                                              if each.kind != "rdma" or each.name in used)

    def _act(self, action: Transfer | Program, server: Server, deadline: float, result: Result) -> None:
        try:
            if isinstance(action, Transfer):
                self.dialler.run(action, server, deadline, result)
                return
            words = [str(self.dialler.programs.paths[action.name]), *action.arguments]
            with processes.Process(words, action.variables) as process:
                result.commands = [process.command]
                judge_program(process.finish(deadline), result)
        except (OSError, ValueError, KeyError) as error:
            result.outcome, result.reason = Outcome.FAILED, f"it could not be run, or read: {error!r}"
