"""One rank of training_test.py. It runs train.py several times, since an interpreter is slow to start.

usage: ranks.py DIRECTORY ADDRESS=PID ADDRESS=PID
"""
import dataclasses
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed

import train
from headrace_feed import Loader, rank_from_environment

EPOCHS = 4
STEPS = 24 * EPOCHS
CHECKPOINT_STEP = 31
CRASH_STEP = 35
KILL_STEP = 34


class Crash(Exception):
    pass


def await_ready(loader: Loader, workers: int) -> None:
    deadline = time.monotonic() + 30
    while sum(worker.state == "ready" for worker in loader.stats().workers) != workers:
        assert time.monotonic() < deadline, loader.stats()
        time.sleep(0.01)


def main() -> None:
    directory = Path(sys.argv[1])
    pids = dict(argument.split("=") for argument in sys.argv[2:])
    rank, _ = rank_from_environment()
    resumed_steps: list[int] = []
    report: dict[str, Any] = {"resumed_steps": resumed_steps}

    def run(name: str, *arguments: str, after_step: train.AfterStep | None = None) -> None:
        train.main([f"--epochs={EPOCHS}", f"--weights={directory / name}.pt",
                    f"--init-method=file://{directory / name}.store", *arguments], after_step)

    def crash(step: int, _: Loader | None) -> None:
        if step == CRASH_STEP:
            torch.distributed.barrier()
            raise Crash

    def kill(step: int, loader: Loader | None) -> None:
        assert loader
        # A worker that was never reached cannot be lost, and on a busy machine one is slow to die.
        if step in (1, STEPS):
            await_ready(loader, 2 if step == 1 else 1)
        stats = loader.stats()
        report["last"] = dataclasses.asdict(stats)
        if step != KILL_STEP:
            return
        served = torch.tensor([worker.batches for worker in stats.workers])
        torch.distributed.all_reduce(served)
        victim = stats.workers[int(served.argmax())].address
        report.update(victim=victim, at_kill=report["last"], state_at_kill=loader.state())
        if rank == 0:
            os.kill(int(pids[victim]), signal.SIGKILL)

    workers = ["--workers", *pids]
    saving = [*workers, f"--checkpoint={directory / 'checkpoint'}"]
    run("memory", "--in-memory")
    run("other_seed", *workers, "--seed=1")
    try:
        run("crashed", *saving, f"--checkpoint-every={CHECKPOINT_STEP}", after_step=crash)
    except Crash:
        run("resumed", *saving, "--checkpoint-every=1000",
            after_step=lambda step, _: resumed_steps.append(step))
    run("killed", *workers, after_step=kill)
    (directory / f"rank{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
