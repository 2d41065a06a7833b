"""Times a state_dict's way to one receiver and to several, beside Gloo's broadcast, and prints Markdown.

Each host is a network namespace on one bridge, with its link shaped both ways, and headrace uses Tcp alone.
A time ends when the last receiver has all, and every byte is then checked. What the source sent is counted
at its interface, with headers. The exit status is 1 if the target is missed.
"""
import argparse
import itertools
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from command_line import parse_flags
from harness import isolate, machine, positive, print_head, print_row
from peers import MIB, Rig, RunFailed, output

SUBNET = "198.51.100"
MOST_RATIO = 1.3


class Turn(NamedTuple):
    seconds: float
    publish_seconds: float
    bytes_sent: int


class Host:
    """A process of weights_host.py, in a network namespace of its own."""

    def __init__(self, python: Path, rank: int) -> None:
        self.rank = rank
        script = Path(__file__).with_name("weights_host.py")
        self.process = subprocess.Popen(["unshare", "--net", str(python), "-B", str(script)], text=True,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def plug_in(self, mbit: int) -> None:
        inside = ["nsenter", "--net", "--target", str(self.process.pid)]
        port = f"port{self.rank}"
        shape = f"root tbf rate {mbit}mbit burst 256kb latency 20ms"
        peer = f"peer name eth0 mtu 9000 netns {self.process.pid}"
        for command in (f"ip link add {port} mtu 9000 type veth {peer}",
                        f"ip link set {port} master switch up", f"tc qdisc add dev {port} {shape}"):
            output(command.split())
        for command in (f"ip address add {SUBNET}.{self.rank + 1}/24 dev eth0", "ip link set eth0 up",
                        "ip link set lo up", f"tc qdisc add dev eth0 {shape}"):
            output([*inside, *command.split()])
        output([*inside, "sh", "-c", "echo reno >/proc/sys/net/ipv4/tcp_congestion_control"])

    def tell(self, *command: object) -> None:
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def answer(self) -> Any:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            raise RunFailed(f"host {self.rank} has failed; --python must have headrace and torch")
        return json.loads(line)

    def bytes_sent(self) -> int:
        lines = Path(f"/proc/{self.process.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[8]) for line in lines if "eth0:" in line)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def ask(hosts: Sequence[Host], *command: object) -> list[Any]:
    for host in hosts:
        host.tell(*command)
    return [host.answer() for host in hosts]


def by_headrace(hosts: Sequence[Host], number: int) -> tuple[float, float]:
    for host in hosts[1:]:
        host.tell("fetch", number)
    called, published = ask(hosts[:1], "publish", number)[0]
    return max(host.answer() for host in hosts[1:]) - published, published - called


def by_gloo(hosts: Sequence[Host], number: int) -> tuple[float, float]:
    spans = ask(hosts, "broadcast", len(hosts))
    return max(end for _, end in spans) - spans[0][0], 0


SIDES = {"headrace": by_headrace, "Gloo's broadcast": by_gloo}


def take_turn(side: str, hosts: Sequence[Host], number: int) -> Turn:
    ask(hosts[:1], "fill", number)
    sent_before = hosts[0].bytes_sent()
    seconds, publish_seconds = SIDES[side](hosts, number)
    sent = hosts[0].bytes_sent() - sent_before
    if not all(ask(hosts[1:], "holds", number)):
        raise RunFailed(f"{side} left a receiver with wrong bytes")
    return Turn(seconds, publish_seconds, sent)


def report(turns: dict[tuple[str, int], list[Turn]], receivers: int, mib: int) -> bool:
    print_head("by", "receivers", "seconds", "spread", "of the time to one", "copies that the source sent")
    seconds = {case: median(turn.seconds for turn in taken) for case, taken in turns.items()}
    for (side, count), taken in turns.items():
        print_row(side, str(count), f"{seconds[side, count]:.2f}",
                  f"{min(taken).seconds:.2f} to {max(taken).seconds:.2f}",
                  f"{seconds[side, count] / seconds[side, 1]:.2f}",
                  f"{median(turn.bytes_sent for turn in taken) / (mib * MIB):.2f}")
    publish = median(turn.publish_seconds for turn in turns["headrace", receivers])
    met = seconds["headrace", receivers] <= MOST_RATIO * seconds["headrace", 1]
    print(f"\nheadrace's times start when `publish` returns, which took {publish:.2f} s more. "
          f"The target of {MOST_RATIO} times the time to one is {'met' if met else 'missed'}.")
    return met


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=positive, default=256, help="the size of the weights (256)")
    parser.add_argument("--receivers", type=positive, default=4, help="how many fetch together (4)")
    parser.add_argument("--mbit", type=positive, default=1000, help="the rate of each host's link (1000)")
    parser.add_argument("--turns", type=positive, default=5, help="how many to take the median of (5)")
    parser.add_argument("--python", type=Path, default=Path(sys.executable), metavar="PATH",
                        help="a Python with headrace and torch (./dev installs one)")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    return parse_flags(parser)


def main() -> int:
    arguments = parse_arguments()
    cpus = isolate(arguments.in_namespace)
    output("ip link add switch up type bridge".split())
    with ExitStack() as stack:
        hosts = [stack.enter_context(closing(Host(arguments.python, rank)))
                 for rank in range(arguments.receivers + 1)]
        for host in hosts:
            # Once a host has spoken, it is in its own namespace.
            versions = host.answer()
            host.plug_in(arguments.mbit)
        for host in hosts:
            host.tell("start", host.rank, len(hosts), f"{SUBNET}.1", arguments.mib)
        for host in hosts:
            host.answer()
        print(f"{machine(Rig(Path(), Path(), cpus[0], cpus[-1], 0))}.\n{versions}; {arguments.mib} MiB on "
              f"links of {arguments.mbit} Mbit/s; medians of {arguments.turns} turns.", flush=True)

        turns = defaultdict(list)
        cases = list(itertools.product(SIDES, sorted({1, arguments.receivers})))
        for number, (side, count) in enumerate(cases * arguments.turns, 1):
            turns[side, count].append(take_turn(side, hosts[:count + 1], number))
    return 0 if report(turns, arguments.receivers, arguments.mib) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (RunFailed, OSError) as failure:
        sys.exit(f"weights: {failure}")
