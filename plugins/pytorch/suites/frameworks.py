"""Runs the programs of workloads.py on two ranks, on Gloo and with Tutti standing in: frameworks.py [NAME ...]

It fails unless both give the same losses or tokens. A rate is from the median step, and is the median over
turns, which alternate between the backends. The frameworks are imported once, and each rank is a fork
with the variables that torchrun would set.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

FORK = multiprocessing.get_context("fork")
ENVIRONMENT = {
    # Each rank registers the backend itself, once it knows whether Tutti is to stand in.
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def rank_main(
    workload: Callable[[Path], Any], directory: Path, settings: dict[str, str], results: Connection
) -> None:
    import torch.distributed as dist
    import tutti_ccl

    os.environ.update(settings)
    with (directory / "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    tutti_ccl.register()
    result = workload(directory)
    dist.barrier()
    dist.destroy_process_group()
    if settings["RANK"] == "0":
        results.send(result)


def run(workload: Callable[[Path], Any], directory: Path, on_tutti: bool) -> tuple[list[float], float]:
    """Gives the values, and the steps in a second."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = {"MASTER_PORT": str(probe.getsockname()[1]), "TUTTI_REPLACE_GLOO": str(int(on_tutti))}
    (directory / "log").write_text("")
    reader, writer = FORK.Pipe(duplex=False)
    ranks = [
        FORK.Process(
            target=rank_main,
            args=(workload, directory, settings | {"RANK": rank, "LOCAL_RANK": rank}, writer),
        )
        for rank in "01"
    ]
    for process in ranks:
        process.start()
    while (running := [process.sentinel for process in ranks if process.is_alive()]) and not any(
        process.exitcode for process in ranks
    ):
        wait(running)
    for process in ranks:
        process.kill()
        process.join()
    log = (directory / "log").read_text()
    if any(process.exitcode for process in ranks) or ("Tutti: serving" in log) != on_tutti:
        sys.exit(f"{workload.__name__} failed on {'Tutti' if on_tutti else 'Gloo'}:\n{log}")
    values, times = reader.recv()
    return values, 1 / statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    workloads = importlib.import_module("workloads")
    known = {workload.__name__: workload for workload in workloads.WORKLOADS}
    if options.turns < 1 or not set(options.names) <= set(known):
        parser.error(f"--turns is at least 1, and the names are {', '.join(known)}")
    # Imported now, or every rank would.
    workloads.transformers.Trainer  # noqa: B018

    print(
        "| Program | Gloo (steps/s) | Tutti (steps/s) | Tutti ÷ Gloo | Largest difference |\n| --- | ---: | ---: | ---: | ---: |"
    )
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        workloads.save_model(directory)
        for program in options.names or known:
            turns = [
                [run(known[program], directory, on_tutti) for on_tutti in (False, True)]
                for _ in range(options.turns)
            ]
            pairs = [pair for gloo, tutti in turns for pair in zip(gloo[0], tutti[0], strict=True)]
            if not pairs or not all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs):
                sys.exit(f"{program} differs between Gloo and Tutti: {pairs}")
            slow, fast = (statistics.median(turn[side][1] for turn in turns) for side in (0, 1))
            difference = max(abs(first - second) for first, second in pairs)
            print(
                f"| {program} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} | {difference:.1g} |", flush=True
            )


if __name__ == "__main__":
    main()
