"""One measurement of each program in the comparison, on loopback with one core for each end.

Every function gives its figures under the keys that headrace's tools use in their JSON.
"""
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

Figures = Mapping[str, float]

MIB = 1 << 20
FIRST_PORT = 17000  # The comparison has a network namespace to itself, so any port is free.
LIMIT_S = 120

UCX_TRANSPORTS = {"tcp": "tcp", "shm": "sm,self"}
# Seconds for each message, and bytes a second.
UCX_ROUGH_PACE = {("tcp", "tag_lat"): (14e-6, 2e9), ("tcp", "tag_bw"): (6e-6, 4e9),
                  ("shm", "tag_lat"): (0.4e-6, 4e9), ("shm", "tag_bw"): (0.06e-6, 10e9)}


class RunFailed(Exception):
    pass


class PeerMissing(RunFailed):
    pass


def cpu_figures(gbit_per_s: float, sender_cores: float, receiver_cores: float) -> Figures:
    return {"sender_cpu_s_per_gb": sender_cores * 8 / gbit_per_s,
            "receiver_cpu_s_per_gb": receiver_cores * 8 / gbit_per_s}


def output(command: Sequence[object], env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=LIMIT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunFailed(str(error)) from error
    if done.returncode != 0:
        raise RunFailed(f"{' '.join(words)}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def listening(port: int, host: Sequence[str]) -> bool:
    # Connecting to find out would use up a server that serves one client.
    return bool(output([*host, "ss", "--no-header", "--listening", "--tcp", f"sport = :{port}"]))


@contextmanager
def serving(port: int, server: Sequence[object], env: Mapping[str, str] | None = None,
            host: Sequence[str] = ()) -> Iterator[None]:
    """Keeps a server running, from when it listens. `host` is a command that enters its namespace."""
    command = [str(word) for word in [*host, *server]]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as peer:
        try:
            deadline = time.monotonic() + 10
            while not listening(port, host):
                if peer.poll() is not None or time.monotonic() > deadline:
                    raise RunFailed(f"{' '.join(command)} did not start listening")
                time.sleep(0.005)
            yield
        finally:
            peer.kill()


@dataclass
class Rig:
    programs: Path
    ucx_perftest: Path
    server_cpu: int
    client_cpu: int
    seconds: float
    runs: int = 0

    def headrace(self, tool: str, transport: str, size: int, *flags: object) -> Figures:
        figures: Figures = json.loads(output([
            self.programs / tool, "--json", "--transport", transport, "--size", size, *flags,
            "--seconds", self.seconds, "--cpu", f"{self.server_cpu},{self.client_cpu}"]))
        return figures

    def zeromq(self, size: int) -> Figures:
        return self._own("zeromq_stream", size)

    def limit(self, name: str, size: int, working_set: int = 0) -> Figures:
        return self._own("limits", name, size, working_set)

    def ucx(self, transport: str, test: str, size: int, settings: Mapping[str, str]) -> Figures:
        if not self.ucx_perftest.exists():
            raise PeerMissing("no UCX; install micromamba, or give --ucx")
        env = os.environ | {"UCX_TLS": UCX_TRANSPORTS[transport], "UCX_NET_DEVICES": "lo", **settings}
        # It runs for a count, not for a time.
        seconds_each, bytes_per_s = UCX_ROUGH_PACE[transport, test]
        count = max(3, int(self.seconds / (seconds_each + size / bytes_per_s)))
        port = self.new_port()
        tool = [self.ucx_perftest, "-p", port]
        client = [*tool, "127.0.0.1", "-f", "-t", test, "-s", size, "-n", count, "-w", max(1, count // 5)]
        row = self._pair(port, tool, client, env).splitlines()[-1].split()
        gbit_per_s = float(row[5]) * MIB * 8e-9
        # It does not tell its CPU time, but both ends spin throughout.
        return {"p50_us": float(row[1]), "gbit_per_s": gbit_per_s, "messages_per_s": float(row[7]),
                **cpu_figures(gbit_per_s, 1, 1)}

    def iperf3(self, size: int, *flags: str) -> Figures:
        port = self.new_port()
        end = json.loads(self._pair(
            port, ["iperf3", "-s", "-1", "-B", "127.0.0.1", "-p", port],
            ["iperf3", "-c", "127.0.0.1", "-p", port, "-t", self.seconds, "-l", size, "-J", *flags]))["end"]
        gbit_per_s = end["sum_received"]["bits_per_second"] / 1e9
        used = end["cpu_utilization_percent"]
        return {"gbit_per_s": gbit_per_s,
                **cpu_figures(gbit_per_s, used["host_total"] / 100, used["remote_total"] / 100)}

    def sockperf(self) -> Figures:
        port = self.new_port()
        link = ["--tcp", "-i", "127.0.0.1", "-p", port, "--nonblocked"]
        text = self._pair(port, ["sockperf", "sr", *link], ["sockperf", "pp", *link, "-t", self.seconds])
        median = re.search(r"percentile 50.000 = *([\d.]+)", text)
        if not median:
            raise RunFailed(f"sockperf printed no median: {text}")
        return {"p50_us": float(median[1])}

    def new_port(self) -> int:
        """The last run's port may linger in TIME_WAIT."""
        self.runs += 1
        return FIRST_PORT + self.runs

    def _own(self, program: str, *arguments: object) -> Figures:
        figures: Figures = json.loads(output([
            self.programs / program, *arguments, self.seconds, self.server_cpu, self.client_cpu]))
        return figures

    def _pair(self, port: int, server: Sequence[object], client: Sequence[object],
              env: Mapping[str, str] | None = None) -> str:
        with serving(port, ["taskset", "-c", self.server_cpu, *server], env):
            return output(["taskset", "-c", self.client_cpu, *client], env)
