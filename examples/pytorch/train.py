"""Trains a classifier on handwritten digits. It can resume in mid-epoch, and use remote workers."""
import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from headrace import DataLoader  # was: from torch.utils.data import DataLoader

from digits import Digits, Sample


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--num-workers", type=int, default=2, help="processes on this host")
    parser.add_argument("--workers", nargs="+", metavar="HOST:PORT", help="`headrace worker`s to use as well")
    parser.add_argument("--key-file", help="holds their key")
    parser.add_argument("--checkpoint", type=Path, help="saved every 20 steps, and resumed from if it exists")
    return parser.parse_args(argv)


def save(contents: object, path: Path) -> None:
    """A crash while writing must leave the last checkpoint whole."""
    partial = path.with_name(path.name + ".partial")
    torch.save(contents, partial)
    partial.replace(path)


def main(argv: Sequence[str] | None = None) -> torch.nn.Module:
    arguments = parse(argv)
    torch.manual_seed(0)
    digits = Digits()
    loader: DataLoader[Sample] = DataLoader(digits, batch_size=32, shuffle=True,
                                            num_workers=arguments.num_workers,
                                            workers=arguments.workers, key_file=arguments.key_file)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Dropout(0.2),
                                torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    first_epoch = step = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        # Dropout and the shuffles of later epochs draw from it.
        torch.set_rng_state(saved["generator"])
        first_epoch, step = saved["epoch"], saved["step"]

    for epoch in range(first_epoch, arguments.epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step += 1
            if arguments.checkpoint and step % 20 == 0:
                save({"epoch": epoch, "step": step, "generator": torch.get_rng_state(),
                      **{name: part.state_dict() for name, part in parts.items()}}, arguments.checkpoint)
        images, labels = digits.held_out()
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
        print(f"epoch {epoch}: accuracy on held-out digits {accuracy:.3f}")
    return model


if __name__ == "__main__":
    main()
