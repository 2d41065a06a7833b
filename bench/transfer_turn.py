"""One turn of `./dev bench transfer` from Python: what `throughput --op OP --piece BYTES` does in C++.

It prints the rate as JSON. The window's owner is a second process.
"""
import argparse
import json
import multiprocessing
import os
import time

import numpy as np

import headrace

TOKEN_TAG, DONE_TAG = 1, 2
LIMIT_S = 100


def touched_memory(engine: headrace.Engine, size: int) -> memoryview:
    memory = engine.allocate(size)
    np.frombuffer(memory, np.uint8).fill(0x5A)
    return memory


def own_window(flags: argparse.Namespace, address: str) -> None:
    os.sched_setaffinity(0, [flags.owner_cpu])
    with headrace.Engine(transports=[flags.transport]) as engine:
        window = engine.expose(touched_memory(engine, flags.pieces * flags.piece))
        channel = engine.connect(address)
        channel.send(TOKEN_TAG, window.token).wait(LIMIT_S)
        channel.recv(DONE_TAG).wait()


def gbit_per_s(flags: argparse.Namespace, engine: headrace.Engine, channel: headrace.Channel) -> float:
    message = channel.recv(TOKEN_TAG).wait(LIMIT_S).data
    assert message is not None
    token = bytes(message)
    random = np.random.default_rng(0)
    size = flags.pieces * flags.piece
    pieces = headrace.PieceList.blocks(touched_memory(engine, size), random.permutation(flags.pieces),
                                       random.permutation(flags.pieces), flags.piece)

    def run_for(seconds: float) -> float:
        start = time.perf_counter()
        transfers = 0
        while (elapsed := time.perf_counter() - start) < seconds or transfers == 0:
            request = channel.write(token, pieces) if flags.op == "write" else channel.read(token, pieces)
            request.wait(LIMIT_S)
            transfers += 1
        return float(transfers * size * 8e-9 / elapsed)

    run_for(flags.seconds / 5)
    return run_for(flags.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transport")
    parser.add_argument("op", choices=("write", "read"))
    for name, kind in (("pieces", int), ("piece", int), ("seconds", float), ("owner_cpu", int), ("cpu", int)):
        parser.add_argument(name, type=kind)
    flags = parser.parse_args()

    os.sched_setaffinity(0, [flags.cpu])
    with headrace.Engine(transports=[flags.transport]) as engine:
        listener = engine.listen()
        context = multiprocessing.get_context("spawn")
        owner = context.Process(target=own_window, args=(flags, listener.address), daemon=True)
        owner.start()
        channel = listener.accept(LIMIT_S)
        print(json.dumps({"gbit_per_s": gbit_per_s(flags, engine, channel)}))
        channel.send(DONE_TAG, b"").wait(LIMIT_S)
        owner.join()


if __name__ == "__main__":
    main()
