"""Runs a tool against a listening end, provokes the step's fault, and judges what comes back."""
import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .outcomes import Outcome, Result, outcome_of, tail_of
from .plan import Fault, Transfer
from .processes import Ending, Process
from .programs import Programs
from .relay import Relay
from .server import Server, address_of

FAILOVER_S = 3
PROGRESS_S = 0.05
PROGRESS_LINE = re.compile(r'^\{"size": .*\}\n', re.MULTILINE)
RESULT_LINE = re.compile(r'^\{"transport": .*\}$', re.MULTILINE)

Row = dict[str, Any]


def is_victim(rail: Row, relay: Relay | None) -> bool:
    return bool(rail["address"] == relay.address and rail["transport"] == "tcp" if relay
                else rail["transport"] == "rdma")


def victims_in(output: str, relay: Relay | None) -> list[Row]:
    """Gives each line of progress's account of the rails that the fault is for."""
    return [rail for line in PROGRESS_LINE.findall(output) for rail in json.loads(line)["rails"]
            if is_victim(rail, relay)]


def provoke(fault: Fault, dialler: Process, relay: Relay | None, deadline: float) -> None:
    if not dialler.wait(deadline, lambda: any(rail["bytes"] for rail in victims_in(dialler.output(), relay))):
        return
    if relay is None:
        dialler.nudge()
    elif fault == Fault.RELAY_RESETS:
        relay.reset()
    else:
        relay.hold()
        dialler.wait(deadline, lambda: any(rail["failovers"] for rail in victims_in(dialler.output(), relay)))
        relay.release()


def nic_of(rail: Row) -> str:
    return str(rail["detail"]).partition(" ")[0]


def nics_in(rows: Sequence[Row]) -> set[str]:
    """Names the dialler's RDMA devices that carried payload."""
    rails = (rail for row in rows for rail in row["rails"])
    return {nic_of(rail) for rail in rails if rail["transport"] == "rdma" and rail["bytes"]}


def complaint_about(rows: Sequence[Row], transfer: Transfer) -> str:
    """A run that ends well may still not have done what the step is for."""
    if not rows:
        return "it printed no result"
    for row in rows:
        if not row["messages"]:
            return f"no message of {row['size']} bytes arrived"
        used = {rail["transport"] for rail in row["rails"]}
        if missing := set(transfer.near.route.transport.split("+")) - used:
            return f"it ran without {' or '.join(missing)}: {row['fallbacks']}"
        if named := transfer.near.route.variables.get("HEADRACE_RDMA_DEVICES"):
            if others := set(map(nic_of, row["rails"])) - set(named.split(",")):
                return f"it was to run on {named}, and ran on {min(others)}"
    return ""


def slow_paths_in(rows: Sequence[Row]) -> str:
    """They are no finding, but they change what the figures say. The rows have the reasons."""
    names = dict.fromkeys(each["what"] for row in rows for each in row["fallbacks"])
    return f"some payload went without: {', '.join(names)}" if names else ""


def complaint_about_failover(victims: Sequence[Row]) -> str:
    if not any(rail["bytes"] for rail in victims):
        return "the rail that was to be lost carried nothing"
    if not any(rail["failovers"] for rail in victims):
        return "the rail was not given up"
    # The first line after the loss may count bytes from before it.
    lost = [rail for rail in victims if rail["failovers"]]
    addresses = [rail["address"] for rail in lost]
    later = [rail for index, rail in enumerate(lost) if rail["address"] in addresses[:index]]
    return "" if any(rail["bytes"] for rail in later) else "the rail did not come back"


def verdict(near: Ending, far: Ending) -> tuple[Outcome, str]:
    """An end that crashes makes the other fail, and one that fails may leave the other waiting."""
    outcomes = {"the dialler": outcome_of(near), "the listener": outcome_of(far)}
    order = (Outcome.CRASHED, Outcome.HUNG if near.status is None else Outcome.FAILED, Outcome.HUNG)
    for worst in order:
        if reasons := [f"{end}: {reason}" for end, (outcome, reason) in outcomes.items() if outcome == worst]:
            return worst, "; ".join(reasons)
    return Outcome.PASSED, ""


@dataclass(frozen=True)
class Dialler:
    programs: Programs
    key_file: Path
    seconds: float

    def run(self, transfer: Transfer, server: Server, deadline: float, result: Result) -> None:
        ports = server.start(transfer.far.name())
        if not ports:
            far = server.stop()
            result.outcome, reason = outcome_of(far) if far.status != 0 else (Outcome.FAILED, "it ended")
            result.reason = f"the listener did not start: {reason}"
            result.commands, result.output = [far.command], tail_of(far.output)
            return

        with ExitStack() as stack:
            addresses = [address_of(server.host(), ports[0])]
            relay = None
            if transfer.fault in (Fault.RELAY_RESETS, Fault.RELAY_HOLDS):
                relay = stack.enter_context(Relay(server.host(), ports[-1]))
                addresses.append(relay.address)
            dialler = stack.enter_context(self._start(transfer, addresses))
            result.commands = [dialler.command]
            if transfer.fault != Fault.NONE:
                provoke(transfer.fault, dialler, relay, deadline)
            whole = dialler.finish(deadline)
            far = server.stop()

        near = Ending(whole.command, whole.status, PROGRESS_LINE.sub("", whole.output))
        result.commands.append(far.command)
        result.figures = [json.loads(line) for line in RESULT_LINE.findall(near.output)]
        result.outcome, result.reason = verdict(near, far)
        if result.outcome == Outcome.PASSED:
            result.reason = complaint_about(result.figures, transfer)
            if transfer.fault != Fault.NONE:
                result.reason = result.reason or complaint_about_failover(victims_in(whole.output, relay))
            result.outcome = Outcome.FAILED if result.reason else Outcome.PASSED
        if result.outcome == Outcome.PASSED:
            result.reason = slow_paths_in(result.figures)
        else:
            result.output = ["The dialler:", *tail_of(near.output), "The listener:", *tail_of(far.output)]

    def _start(self, transfer: Transfer, addresses: Sequence[str]) -> Process:
        timing = ["--seconds", f"{self.seconds / 4 if '--verify' in transfer.flags else self.seconds:g}"]
        if transfer.fault != Fault.NONE:
            timing = ["--seconds", f"{max(FAILOVER_S, self.seconds):g}", "--progress", f"{PROGRESS_S}"]
        variables = dict(transfer.near.route.variables)
        if transfer.fault == Fault.QUEUE_PAIRS_FAIL:
            # LD_PRELOAD cannot hold a path that has a space, as a bundle's may.
            link = self.key_file.with_name("queue_pair_fault.so")
            link.unlink(missing_ok=True)
            link.symlink_to(self.programs.paths["queue_pair_fault"])
            variables["LD_PRELOAD"] = f"{link} {os.environ.get('LD_PRELOAD', '')}".strip()
        return Process([str(self.programs.paths[transfer.near.tool]), "--json", *transfer.near.flags(),
                        *transfer.flags, *timing, "--key-file", str(self.key_file),
                        "--connect", ",".join(addresses)], variables)
