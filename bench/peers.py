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


class RunFailed(Exception):
    pass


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
                time.sleep(0.02)
            yield
        finally:
            peer.kill()


@dataclass
class Rig:
    programs: Path
    ucx_perftest: Path
    server_cpu: int
    client_cpu: int
    seconds: int
    runs: int = 0

    def headrace(self, tool: str, transport: str, size: int, *flags: object) -> Figures:
        figures: Figures = json.loads(output([
            self.programs / tool, "--json", "--transport", transport, "--size", size, *flags,
            "--seconds", self.seconds, "--cpu", f"{self.server_cpu},{self.client_cpu}"]))
        return figures

    def zeromq(self, size: int) -> Figures:
        figures: Figures = json.loads(output([
            self.programs / "zeromq_stream", size, self.seconds, self.server_cpu, self.client_cpu]))
        return figures

    def ucx(self, transports: str, test: str, size: int, typical_per_s: int) -> Figures:
        env = os.environ | {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
        if size >= MIB:  # Its best setting: the default segments make large messages over TCP much slower.
            env |= {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
        count = typical_per_s * self.seconds
        port = self.new_port()
        tool = [self.ucx_perftest, "-p", port]
        client = [*tool, "127.0.0.1", "-f", "-t", test, "-s", size, "-n", count, "-w", count // 5]
        row = self._pair(port, tool, client, env).splitlines()[-1].split()
        return {"p50_us": float(row[1]), "gbit_per_s": float(row[5]) * MIB * 8e-9,
                "messages_per_s": float(row[7])}

    def iperf3(self, size: int) -> Figures:
        port = self.new_port()
        result = json.loads(self._pair(
            port, ["iperf3", "-s", "-1", "-B", "127.0.0.1", "-p", port],
            ["iperf3", "-c", "127.0.0.1", "-p", port, "-t", self.seconds, "-l", size, "-J"]))
        return {"gbit_per_s": result["end"]["sum_received"]["bits_per_second"] / 1e9}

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

    def _pair(self, port: int, server: Sequence[object], client: Sequence[object],
              env: Mapping[str, str] | None = None) -> str:
        with serving(port, ["taskset", "-c", self.server_cpu, *server], env):
            return output(["taskset", "-c", self.client_cpu, *client], env)
