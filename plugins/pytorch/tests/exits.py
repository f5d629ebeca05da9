"""Forks jobs whose ranks leave through the interpreter's ordinary exit, and prints their statuses."""

import atexit
import os
import sys

import tutti_ccl  # noqa: F401 (importing it before PyTorch must work too)

# isort: split
import torch
import torch.distributed as dist


def rank_main(rank: int, status: int) -> None:
    dist.init_process_group("tutti", init_method=f"file://{sys.argv[1]}/{status}", rank=rank, world_size=2)
    if status:
        # A receive from any source leaves requests behind, and a child must not wait for its parent's.
        pending = dist.irecv(torch.ones(1))
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        dist.send(torch.ones(1), 1 - rank)
        assert pending and pending.wait()
    else:
        atexit.register(dist.barrier)
    for _ in range(20):
        dist.all_reduce(torch.ones(1 << 18)[::2], async_op=True).get_future().then(lambda done: done.value())
    sys.exit(status)


def main() -> None:
    for status in (3, 0):
        children = []
        for rank in range(2):
            children.append(os.fork())
            if children[-1] == 0:
                rank_main(rank, status)
        for child in children:
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


main()
