"""Trains with checkpoints under `torchrun --max-restarts 1`. The first time, rank 1 is killed in mid-step."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

DIRECTORY = Path(sys.argv[1])


def die(gradient: torch.Tensor) -> None:
    (DIRECTORY / "killed at").write_text(str(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


def train(checkpoint: Path, fatal_step: int | None) -> None:
    torch.manual_seed(0)
    model, first = DistributedDataParallel(torch.nn.Linear(8, 1)), 0
    if checkpoint.exists():
        first, weights = torch.load(checkpoint)
        model.load_state_dict(weights)
        print(f"resumed at step {first}\n", end="")
    dist.barrier()
    for step in range(first, 10):
        if dist.get_rank() == 0:
            torch.save((step, model.state_dict()), checkpoint)
        torch.manual_seed(2 * step + dist.get_rank())
        loss = (model(torch.rand(4, 8)) - 1).square().mean()
        if step == fatal_step and dist.get_rank() == 1:
            loss.register_hook(die)  # type: ignore[no-untyped-call]
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad  # type: ignore[operator]
        model.zero_grad()
    if dist.get_rank() == 0:
        print(f"loss {loss.item()!r}\n", end="")


def main() -> None:
    is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    # torchrun would otherwise end the survivor, perhaps before it has told what it knows.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    try:
        train(DIRECTORY / "checkpoint", None if is_restart else 5)
    except RuntimeError as error:
        delay = time.time() - float((DIRECTORY / "killed at").read_text())
        (DIRECTORY / "error").write_text(f"after {delay:.3f} s: {error}")
        raise
    train(DIRECTORY / "undisturbed", None)
    dist.destroy_process_group()


main()
