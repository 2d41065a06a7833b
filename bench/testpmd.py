"""The raw one-way rate of a memif link: testpmd's txonly into its rxonly, with one core for each.

Each side copies a frame once, as headrace's do. Nothing is acknowledged, and nothing reads the payload.
"""
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from statistics import median

from hosts import started
from peers import Rig, RunFailed

RINGS = (64, 128, 256, 512, 1024, 2048)
BURSTS = (8, 16, 32, 64, 128)
PROBE_S = 0.1


@dataclass(frozen=True)
class Setting:
    ring: int
    burst: int
    sender_role: str

    def __str__(self) -> str:
        return f"ring {self.ring}, burst {self.burst}, {self.sender_role} sends"


class Console:
    def __init__(self, process: subprocess.Popen[str]):
        self.process = process

    def ask(self, command: str, answer: str) -> str:
        """Gives the first line after the command that matches `answer`."""
        assert self.process.stdin and self.process.stdout and self.process.stderr
        print(command, file=self.process.stdin, flush=True)
        line: str
        for line in self.process.stdout:
            if re.search(answer, line):
                return line
        raise RunFailed(f"testpmd ended at '{command}': {self.process.stderr.read()[-300:]}")

    def received_per_s(self) -> float:
        """Since it was last asked."""
        return float(self.ask("show port stats 0", "Rx-pps:").split()[1])


@contextmanager
def console(cpu: int, role: str, socket: str, ring: int, frame: int, mode: str,
            seconds: float) -> Iterator[Console]:
    buffer = (frame + 63) // 64 * 64  # as in headrace: a power of two would waste cache
    device = f"net_memif0,role={role},socket={socket},rsize={ring.bit_length() - 1},bsize={buffer}"
    # The console's thread sleeps, so it can share the core of the one that forwards.
    command = ["stdbuf", "-oL", "dpdk-testpmd", "--no-huge", "-m", 256, "--no-pci", "--no-shconf",
               "--no-telemetry", "--lcores", f"0@{cpu},1@{cpu}", "--vdev", device, "--", "--interactive",
               "--no-mlockall", "--disable-link-check", "--total-num-mbufs", 2048,
               "--mbuf-size", buffer + 128, "--forward-mode", mode, "--txpkts", frame]
    with started(command, seconds, stdin=subprocess.PIPE) as process:
        end = Console(process)
        end.received_per_s()
        yield end


def rates(rig: Rig, frame: int, ring: int, sender_role: str, bursts: Sequence[int],
          seconds: float) -> list[float]:
    """Gbit/s of whole frames for each burst size, counted at the receiver."""
    socket = f"/testpmd-{rig.new_port()}"  # an abstract name, so it belongs to this network namespace
    sending, receiving = (rig.client_cpu, "txonly"), (rig.server_cpu, "rxonly")
    (server_cpu, server_mode), (client_cpu, client_mode) = (
        (sending, receiving) if sender_role == "server" else (receiving, sending))
    limit_s = 2 * seconds * len(bursts)
    results = []
    with (console(server_cpu, "server", socket, ring, frame, server_mode, limit_s) as server,
          console(client_cpu, "client", socket, ring, frame, client_mode, limit_s) as client):
        receiver = client if sender_role == "server" else server
        for burst in bursts:
            for end in (server, client):
                end.ask(f"set burst {burst}\nstart", "packets/burst")
            time.sleep(seconds / 5)
            receiver.received_per_s()
            time.sleep(seconds)
            results.append(receiver.received_per_s() * frame * 8e-9)
            for end in (server, client):
                end.ask("stop", "^Done")
    if not max(results):
        raise RunFailed("testpmd received nothing")
    return results


def rate(rig: Rig, frame: int, setting: Setting, seconds: float) -> float:
    return rates(rig, frame, setting.ring, setting.sender_role, [setting.burst], seconds)[0]


def best_setting(rig: Rig, frame: int) -> Setting:
    found: dict[Setting, float] = {}
    for ring, role in product(RINGS, ("client", "server")):
        result, burst = max(zip(rates(rig, frame, ring, role, BURSTS, PROBE_S), BURSTS))
        found[Setting(ring, burst, role)] = result
    # A spell in which the cores share a cache can crown a poor setting, so the leaders take turns again.
    leaders = sorted(found, key=found.__getitem__)[-4:]
    turns = [{setting: rate(rig, frame, setting, PROBE_S) for setting in leaders} for _ in range(3)]
    return max(leaders, key=lambda setting: median(turn[setting] for turn in turns))
