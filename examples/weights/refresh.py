"""A trainer refreshes the weights of four other processes after each step, and they check every byte."""
from __future__ import annotations

import argparse
import hashlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import torch

import headrace

RECEIVERS = 4
LIMIT_S = 120


def make_model(width: int) -> Any:
    return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.ReLU(),
                               torch.nn.Linear(width, width))


def fingerprint(model: Any) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def receive(address: str, width: int, trainer: Connection) -> None:
    """Stands for an inference server. It fetches each version that the trainer tells it of."""
    model = make_model(width)
    with headrace.Engine() as engine, headrace.WeightSubscriber(engine, address) as subscriber:
        while trainer.recv():
            version = subscriber.fetch(model.state_dict(), newer_than=subscriber.version, timeout=LIMIT_S)
            trainer.send((version, fingerprint(model)))


def take_step(model: Any, inputs: Any) -> None:
    model.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


def train(publisher: headrace.WeightPublisher, receivers: list[Connection], width: int, steps: int) -> None:
    model = make_model(width)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    for _ in range(steps):
        expected = (publisher.publish(model.state_dict()), fingerprint(model))
        for receiver in receivers:
            receiver.send(True)

        # The next step changes the parameters while the receivers fetch.
        take_step(model, torch.randn(32, width))

        if any(receiver.recv() != expected for receiver in receivers):
            raise SystemExit("a receiver's weights differ from those that were published")
        print(f"version {expected[0]}: {len(receivers)} receivers have every byte")
    copies = publisher.stats().bytes_sent / max(steps * size, 1)
    print(f"the trainer sent {copies:.2f} copies of each version of {size / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="of the model's layers (2048)")
    parser.add_argument("--steps", type=int, default=5, help="how many versions to publish (5)")
    arguments = parser.parse_args()

    # The server imports torch once, and has no engine or thread for its children to inherit.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with headrace.Engine() as engine, headrace.WeightPublisher(engine, peer_timeout=30) as publisher:
        receivers, processes = [], []
        for _ in range(RECEIVERS):
            ours, theirs = context.Pipe()
            process = context.Process(target=receive, args=(publisher.address, arguments.width, theirs),
                                      daemon=True)
            process.start()
            theirs.close()
            receivers.append(ours)
            processes.append(process)
        train(publisher, receivers, arguments.width, arguments.steps)
        for receiver, process in zip(receivers, processes):
            receiver.send(False)
            process.join()


if __name__ == "__main__":
    main()
