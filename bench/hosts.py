"""One measurement of each kind between the two hosts that `rig` builds."""
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peers import LIMIT_S, MIB, Rig, RunFailed, output, serving

RIG = Path(__file__).with_name("rig")
NEAR = ("ip", "netns", "exec", "near")
FAR = ("ip", "netns", "exec", "far")
NEAR_ADDRESSES = ("198.51.100.1", "203.0.113.1")
FAR_ADDRESSES = ("198.51.100.2", "203.0.113.2")
BOTH = (0, 1)
SAMPLE_S = 0.05


@dataclass(frozen=True)
class Event:
    """A command of `rig`, and when in the measured phase to give it."""
    at_s: float
    command: str


@dataclass(frozen=True)
class Sample:
    """One line of --progress: the payload that the receiver acknowledged on each rail."""
    start_s: float
    end_s: float
    gbit_per_s: Sequence[float]


@dataclass(frozen=True)
class Run:
    figures: dict[str, Any]
    samples: Sequence[Sample]
    # When each event's command was started, so the time that it takes counts against headrace.
    events_s: Sequence[float]


@dataclass(frozen=True)
class Transport:
    """A value of --transport, and the flags that it needs on each host."""
    name: str = "tcp"
    near: Sequence[str] = ()
    far: Sequence[str] = ()


def on_bridge(name: str) -> Transport:
    """Puts the DPDK rail on the link that `rig bridge` adds."""
    port = ("--dpdk-device", "net_af_packet0,iface=p0", "--dpdk-address")
    return Transport(name, (*port, "192.0.2.1/24"), (*port, "192.0.2.2/24"))


def enter_rig() -> None:
    """Starts this program again within a rig, unless it is in one."""
    if os.environ.get("HEADRACE_RIG") != "built":
        os.execv(RIG, [str(RIG), "run", sys.executable, "-B", *sys.argv])


def bridge_counts() -> tuple[int, int]:
    """The frames seen and dropped since the last `rig lose`."""
    seen, dropped = output([RIG, "counts"]).split()
    return int(seen), int(dropped)


def change(command: str) -> None:
    output([RIG, *command.split()])


def reset(rates: str) -> None:
    for command in ("heal 0", "heal 1", f"rates {rates}"):
        change(command)


@contextmanager
def started(command: Sequence[object], seconds: float,
            stdin: int | None = None) -> Iterator[subprocess.Popen[str]]:
    """The process is killed on the way out, or if it runs far longer than `seconds`."""
    with subprocess.Popen([str(word) for word in command], text=True, stdin=stdin,
                          stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        watchdog = threading.Timer(seconds + LIMIT_S / 4, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def follow(sender: subprocess.Popen[str], events: Sequence[Event]) -> Run:
    """Reads the sender's output to its end, and gives each event's command when its time has come."""
    assert sender.stdout and sender.stderr
    samples: list[Sample] = []
    events_s: list[float] = []
    complaint = ""
    for text in sender.stderr:
        if not text.startswith("{"):
            complaint += text
            continue
        line = json.loads(text)
        end_s = line["elapsed_s"]
        samples.append(Sample(end_s - line["interval_s"], end_s, [r["gbit_per_s"] for r in line["rails"]]))
        if len(events_s) < len(events) and end_s >= events[len(events_s)].at_s:
            command = events[len(events_s)].command
            events_s.append(end_s + time.monotonic() - line["monotonic_s"])
            change(command)
    result = sender.stdout.read()
    if sender.wait() != 0:
        raise RunFailed(complaint.strip() or "the run hung, or was killed")
    if len(events_s) < len(events):
        raise RunFailed(f"the run ended before '{events[len(events_s)].command}'")
    return Run(json.loads(result), samples, events_s)


def headrace(rig: Rig, tool: str, size: int, rails: Sequence[int] = BOTH, seconds: float | None = None,
             events: Sequence[Event] = (), transport: Transport = Transport()) -> Run:
    """A verified run from near to far. `tool` may be followed by arguments."""
    name, *arguments = tool.split()
    seconds = seconds or rig.seconds
    common = [rig.programs / name, *arguments, "--json", "--verify", "--transport", transport.name,
              "--cpu", f"{rig.server_cpu},{rig.client_cpu}"]
    listen = ",".join(f"{FAR_ADDRESSES[rail]}:0" for rail in rails)
    with started([*FAR, *common, *transport.far, "--trust-network", "--listen", listen], seconds) as receiver:
        assert receiver.stdout and receiver.stderr
        if not (greeting := receiver.stdout.readline()):
            raise RunFailed(receiver.stderr.read().strip())
        command = [*NEAR, *common, *transport.near, "--connect", json.loads(greeting)["listening"],
                   "--bind", ",".join(NEAR_ADDRESSES[rail] for rail in rails), "--size", size,
                   "--seconds", seconds, *(["--progress", SAMPLE_S] if events else [])]
        try:
            with started(command, seconds) as sender:
                run = follow(sender, events)
        except RunFailed as failure:
            # Only the receiver knows of a wrong byte. It needs a moment to say so.
            time.sleep(0.2)
            receiver.kill()
            raise RunFailed(f"{failure} {receiver.stderr.read()}".strip()) from failure
        if receiver.wait() != 0:
            raise RunFailed(receiver.stderr.read().strip() or "the receiver hung, or was killed")
    came_up = {(rail["transport"], rail["address"]) for rail in run.figures["rails"]}
    if len(came_up) != len(rails) * len(transport.name.split("+")):
        raise RunFailed(f"a rail never came up: {run.figures['fallbacks']}")
    return run


def iperf3_sum(rig: Rig, rails: Sequence[int] = BOTH, connections: int = 1) -> float:
    """The Gbit/s of one iperf3 on each rail at once. They are not pinned, which could only slow them."""
    clients = []
    with ExitStack() as servers, ThreadPoolExecutor() as threads:
        for address in (FAR_ADDRESSES[rail] for rail in rails):
            port = rig.new_port()
            servers.enter_context(serving(port, ["iperf3", "-s", "-1", "-B", address, "-p", port], host=FAR))
            clients.append([*NEAR, "iperf3", "-c", address, "-p", port, "-t", rig.seconds, "-l", MIB, "-J",
                            "-P", connections])
        results = [json.loads(text) for text in threads.map(output, clients)]
    # With -J it reports a failure only in the result.
    if errors := [result["error"] for result in results if "error" in result]:
        raise RunFailed(f"iperf3: {errors[0]}")
    return sum(float(result["end"]["sum_received"]["bits_per_second"]) for result in results) / 1e9
