"""Trains a classifier on handwritten digits, under torchrun, with batches from worker.py."""
import argparse
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed

import digits
from headrace_feed import BatchId, Loader, rank_from_environment

Tensors = Mapping[str, torch.Tensor]
AfterStep = Callable[[int, Loader | None], None]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workers", nargs="+", metavar="ADDRESS")
    source.add_argument("--in-memory", action="store_true", help="make the batches here, with no loader")
    parser.add_argument("--key-file", help="holds the workers' key")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="of the batches; the first weights are fixed")
    parser.add_argument("--checkpoint", type=Path, help="saved as it trains, and resumed from if it exists")
    parser.add_argument("--checkpoint-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--weights", type=Path, help="where to save the final weights")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    arguments = parser.parse_args(argv)
    if arguments.checkpoint and arguments.in_memory:
        parser.error("--checkpoint needs --workers")
    if arguments.checkpoint_every < 1:
        parser.error("--checkpoint-every must be at least 1")
    return arguments


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


def accuracy(model: torch.nn.Module) -> float:
    data = as_tensors(digits.Digits().held_out())
    with torch.no_grad():
        return float((model(data["images"]).argmax(1) == data["labels"]).float().mean())


def as_tensors(arrays: Mapping[str, Any]) -> Tensors:
    # Copied into PyTorch's memory, which is aligned as a batch's is. BLAS may round otherwise if it is not.
    return {name: torch.tensor(array) for name, array in arrays.items()}


def from_memory(seed: int, epochs: int, rank: int, world_size: int) -> Iterator[Tensors]:
    data = digits.Digits()
    for epoch in range(epochs):
        for step in range(digits.BATCHES // world_size):
            yield as_tensors(data.batch(BatchId(seed, epoch, step * world_size + rank)))


def from_loader(loader: Loader, epochs: int) -> Iterator[Tensors]:
    for epoch in range(loader.current_epoch, epochs):
        yield from loader.epoch(epoch)


def save(contents: object, path: Path) -> None:
    """A crash while writing must leave the last checkpoint whole."""
    partial = path.with_name(path.name + ".partial")
    torch.save(contents, partial)
    partial.replace(path)


def train(arguments: argparse.Namespace, rank: int, world_size: int, loader: Loader | None,
          after_step: AfterStep | None) -> torch.nn.Module:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = 0
    if loader and arguments.checkpoint and arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.restore(saved["loader"])
        step = saved["step"]

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    batches = (from_loader(loader, arguments.epochs) if loader
               else from_memory(arguments.seed, arguments.epochs, rank, world_size))
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(parallel(batch["images"]), batch["labels"]).backward()
        optimizer.step()
        step += 1
        # The ranks keep in step, so one loader's state serves them all.
        if loader and arguments.checkpoint and rank == 0 and step % arguments.checkpoint_every == 0:
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": loader.state(),
                  "step": step}, arguments.checkpoint)
        if after_step:
            after_step(step, loader)
    return model


def main(argv: Sequence[str] | None = None, after_step: AfterStep | None = None) -> None:
    arguments = parse(argv)
    rank, world_size = rank_from_environment()
    with contextlib.ExitStack() as stack:
        torch.distributed.init_process_group("gloo", arguments.init_method, rank=rank, world_size=world_size)
        stack.callback(torch.distributed.destroy_process_group)
        loader = None
        if arguments.workers:
            loader = stack.enter_context(Loader(arguments.workers, dataset=digits.NAME, seed=arguments.seed,
                                                rank=rank, world_size=world_size,
                                                key_file=arguments.key_file))
        model = train(arguments, rank, world_size, loader, after_step)
    if rank == 0:
        print(f"accuracy on held-out digits: {accuracy(model):.3f}")
        if arguments.weights:
            save(model.state_dict(), arguments.weights)


if __name__ == "__main__":
    main()
