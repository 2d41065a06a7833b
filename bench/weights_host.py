"""One host of bench/weights.py. It answers each line of JSON on its input with one on its output.

Rank 0 is the source. Times are of the monotonic clock, which all the hosts share.
"""
import json
import os
import sys
import time
from datetime import timedelta
from importlib import import_module
from typing import Any

from peers import LIMIT_S, MIB

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="eth0", TORCH_CPP_LOG_LEVEL="ERROR")
# By name, so that the types check alike with these packages and without them.
headrace: Any = import_module("headrace")
torch: Any = import_module("torch")

TENSORS = 64


class Host:
    def start(self, rank: int, hosts: int, source: str, mib: int) -> None:
        self.rank = rank
        # Gloo gets its best case, one tensor. headrace gets the parts of it as a state_dict.
        self.flat = torch.zeros(mib * MIB // 4, dtype=torch.int32)
        self.state = {f"layer.{index}": part for index, part in enumerate(self.flat.chunk(TENSORS))}
        engine = headrace.Engine(transports=["tcp"], trust_network=True)
        if rank == 0:
            self.publisher = headrace.WeightPublisher(engine, f"{source}:7000")
        else:
            self.subscriber = headrace.WeightSubscriber(engine, f"{source}:7000")
        torch.distributed.init_process_group("gloo", f"tcp://{source}:7001", rank=rank, world_size=hosts,
                                             timeout=timedelta(seconds=LIMIT_S))
        self.groups = {size: torch.distributed.new_group(list(range(size))) for size in sorted({2, hosts})}

    def fill(self, turn: int) -> None:
        torch.arange(turn, turn + len(self.flat), out=self.flat)

    def holds(self, turn: int) -> bool:
        return bool(torch.equal(self.flat, torch.arange(turn, turn + len(self.flat), dtype=torch.int32)))

    def publish(self, turn: int) -> tuple[float, float]:
        start = time.monotonic()
        self.publisher.publish(self.state, turn)
        return start, time.monotonic()

    def fetch(self, turn: int) -> float:
        self.subscriber.fetch(self.state, newer_than=turn - 1, timeout=LIMIT_S)
        return time.monotonic()

    def broadcast(self, hosts: int) -> tuple[float, float]:
        torch.distributed.barrier(self.groups[hosts])
        start = time.monotonic()
        torch.distributed.broadcast(self.flat, 0, self.groups[hosts])
        return start, time.monotonic()


def main() -> None:
    # Gloo prints on the standard output.
    answers = open(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    host = Host()
    print(json.dumps(f"PyTorch {torch.__version__}, headrace {headrace.__version__}"), file=answers)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(host, name)(*arguments)), file=answers)


if __name__ == "__main__":
    main()
