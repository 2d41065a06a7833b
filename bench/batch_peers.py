"""Moves ready batches from one worker process to one trainer process by other means than headrace.

The workloads and the method are those of bench/feed: each process is pinned to a core, and the trainer reads
a word of every cache line and checks the sum. It prints the medians of several windows as one line of JSON.
A GB is 1e9 bytes of tensors.
"""
import argparse
import itertools
import json
import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from importlib import import_module
from statistics import median
from typing import Any

from command_line import parse_flags, time_in_seconds

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# By name, so that the types check alike with these packages and without them.
np: Any = import_module("numpy")
torch: Any = import_module("torch")
zmq: Any = import_module("zmq")

Batch = list[Any]  # of arrays, or of tensors
Stream = Generator[tuple[int, Batch], None, None]  # Each batch comes with its worker's process id.

LIMIT_S = 15
LONGEST_WARM_UP_S = 0.7
IN_FLIGHT = 2  # DataLoader's own default, and ZeroMQ's high-water mark at each end


def make_workload(name: str) -> list[Batch]:
    """Distinct batches, about 130 MB or more together, so that the cache cannot hold them."""
    random = np.random.default_rng(0)

    def vision() -> Batch:
        return [random.integers(0, 256, (256, 3, 224, 224), np.uint8),
                random.integers(0, 1000, 256, np.int64)]

    def rec() -> Batch:
        batch = [random.random((4096, 13), np.float32), random.random(4096, np.float32)]
        for _ in range(26):
            lengths = random.integers(0, 9, 4096, np.int32)
            batch += [random.integers(0, 1 << 40, lengths.sum(), np.int64), lengths]
        return batch

    return [vision() for _ in range(4)] if name == "vision" else [rec() for _ in range(32)]


def as_tensors(arrays: Batch) -> Batch:
    return [torch.from_numpy(array) for array in arrays]


def line_sum(tensors: Batch) -> int:
    return sum(int(tensor.numpy().reshape(-1).view(np.uint64)[::8].sum()) for tensor in tensors)


def cpu_seconds(pid: int) -> float:
    """User and system time of all its threads. The clock's number is what clock_getcpuclockid gives."""
    return time.clock_gettime((~pid << 3) | 2)


@contextmanager
def worker(cpu: int, body: Callable[[], None]) -> Iterator[int]:
    def pinned() -> None:
        os.sched_setaffinity(0, [cpu])
        body()

    process = multiprocessing.get_context("fork").Process(target=pinned, daemon=True)
    process.start()
    try:
        assert process.pid
        yield process.pid
    finally:
        process.kill()
        process.join()


def dataloader(workload: Sequence[Batch], cpu: int) -> Stream:
    class Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[int | Batch]:
            os.sched_setaffinity(0, [cpu])
            yield os.getpid()
            # New tensors each time: torch moves a tensor's storage into shared memory, so sending the same
            # one again would skip the copy that a new batch needs.
            yield from map(as_tensors, itertools.cycle(workload))

    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=1, timeout=LIMIT_S,
                                               prefetch_factor=IN_FLIGHT, multiprocessing_context="fork"))
    pid = next(batches)
    for batch in batches:
        yield pid, batch


def pyzmq(workload: Sequence[Batch], cpu: int) -> Stream:
    """A header of types and shapes, then a frame for each tensor, which neither end copies."""
    port_in, port_out = multiprocessing.Pipe(duplex=False)

    def send() -> None:
        push = zmq.Context().socket(zmq.PUSH)
        push.sndhwm, push.sndtimeo = IN_FLIGHT, LIMIT_S * 1000
        push.connect(f"tcp://127.0.0.1:{port_in.recv()}")
        for batch in itertools.cycle(workload):
            header = pickle.dumps([(array.dtype.str, array.shape) for array in batch])
            push.send_multipart([header, *batch], copy=False)

    with worker(cpu, send) as pid, zmq.Context() as context, context.socket(zmq.PULL) as pull:
        pull.rcvhwm, pull.rcvtimeo = IN_FLIGHT, LIMIT_S * 1000
        pull.bind("tcp://127.0.0.1:*")
        port_out.send(int(pull.last_endpoint.rsplit(b":", 1)[1]))
        while True:
            header, *frames = pull.recv_multipart(copy=False)
            yield pid, [torch.from_numpy(np.frombuffer(frame, dtype).reshape(shape))
                        for frame, (dtype, shape) in zip(frames, pickle.loads(header.bytes))]


def gloo(workload: Sequence[Batch], cpu: int) -> Stream:
    """A header of first dimensions, then a receive for each tensor, into buffers that are reused."""
    dist = torch.distributed

    def join(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2,
                                timeout=timedelta(seconds=LIMIT_S))

    def send() -> None:
        join(1)
        for batch in itertools.cycle([as_tensors(arrays) for arrays in workload]):
            dist.send(torch.tensor([len(tensor) for tensor in batch]), 0)
            for work in [dist.isend(tensor, 0, tag=tag) for tag, tensor in enumerate(batch, 1)]:
                work.wait()

    with tempfile.TemporaryDirectory() as directory, worker(cpu, send) as pid:
        join(0)
        buffers = as_tensors([np.empty_like(max(column, key=len)) for column in zip(*workload)])
        lengths = torch.empty(len(buffers), dtype=torch.int64)
        while True:
            dist.recv(lengths, 1)
            batch = [buffer[:length] for buffer, length in zip(buffers, lengths.tolist())]
            for work in [dist.irecv(tensor, 1, tag=tag) for tag, tensor in enumerate(batch, 1)]:
                work.wait()
            yield pid, batch


PEERS = {peer.__name__: peer for peer in (dataloader, pyzmq, gloo)}


class Trainer:
    def __init__(self, workload: Sequence[Batch], stream: Stream) -> None:
        self.expected = itertools.cycle([(line_sum(as_tensors(arrays)), sum(array.nbytes for array in arrays))
                                         for arrays in workload])
        self.stream = stream
        self.worker = 0
        self.step()  # starts the worker

    def step(self) -> int:
        """Gives the batch's bytes."""
        self.worker, batch = next(self.stream)
        checksum, size = next(self.expected)
        if line_sum(batch) != checksum:
            raise RuntimeError("a batch is not what the worker was to send")
        return int(size)

    def window(self, length_s: float) -> dict[str, float]:
        start, worker_cpu, trainer_cpu = time.perf_counter(), cpu_seconds(self.worker), time.process_time()
        batches, gb = 0, 0.0
        while batches == 0 or time.perf_counter() - start < length_s:
            gb += self.step() / 1e9
            batches += 1
        seconds = time.perf_counter() - start
        return {"gb_per_s": gb / seconds, "batches_per_s": batches / seconds,
                "worker_cpu_s_per_gb": (cpu_seconds(self.worker) - worker_cpu) / gb,
                "trainer_cpu_s_per_gb": (time.process_time() - trainer_cpu) / gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=str.lower, choices=PEERS)
    parser.add_argument("--workload", type=str.lower, choices=("vision", "rec"), default="vision")
    parser.add_argument("--seconds", type=time_in_seconds, default=2, help="the length of a window (2)")
    parser.add_argument("--windows", type=int, default=3, help="how many to take the median of (3)")
    arguments = parse_flags(parser)
    if not (arguments.seconds > 0 and arguments.windows > 0):
        parser.error("--seconds and --windows must be more than 0")

    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[-1:])
    workload = make_workload(arguments.workload)
    with closing(PEERS[arguments.peer](workload, cpus[0])) as stream:
        trainer = Trainer(workload, stream)
        trainer.window(min(LONGEST_WARM_UP_S, 2 * arguments.seconds))
        windows = [trainer.window(arguments.seconds) for _ in range(arguments.windows)]

    print(json.dumps({"peer": arguments.peer, "workload": arguments.workload, "tensors": len(workload[0]),
                      "batch_mb": sum(array.nbytes for array in workload[0]) / 1e6,
                      **{key: median(window[key] for window in windows) for key in windows[0]},
                      "torch": torch.__version__, "pyzmq": zmq.__version__}), flush=True)


if __name__ == "__main__":
    main()
