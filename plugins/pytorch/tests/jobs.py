"""Runs a test on several ranks. They are forks of this process, so PyTorch is imported only once."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Collection
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.tensor  # `assert_close` imports it, and here that happens once for all ranks.
from torch._C._distributed_c10d import FileStore, Store

# It only ends a test that has hung.
PATIENCE = timedelta(seconds=240)
ENVIRONMENT = {
    "UCC_CONFIG_FILE": "",
    "UCC_TL_TCP_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}

Body = Callable[[int, int], None]
_store: list[Store] = []


def store() -> Store:
    return _store[0]


def signal(event: str) -> None:
    """Tells the other ranks, by way of the store."""
    store().set(f"event/{event}", "")


def await_signal(event: str) -> None:
    store().wait([f"event/{event}"], PATIENCE)


def join(rank: int, size: int, backend: str = "tutti", timeout: timedelta = PATIENCE) -> None:
    dist.init_process_group(backend, store=store(), rank=rank, world_size=size, timeout=timeout)


def world() -> Any:
    return dist.group.WORLD


def backend() -> Any:
    return world()._get_backend(torch.device("cpu"))


def _rank(body: Body, rank: int, size: int, directory: str, joins: bool, settings: dict[str, str]) -> None:
    try:
        os.environ.update(ENVIRONMENT, **settings)
        torch.set_num_threads(1)
        _store.append(FileStore(f"{directory}/store", -1))
        if joins:
            join(rank, size)
        body(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        with open(f"{directory}/failures", "a") as failures:
            failures.write(f"rank {rank}: {traceback.format_exc()}\n")
        raise


def run(body: Body, size: int, *, joins: bool = True, killed: Collection[int] = (), **settings: str) -> None:
    """Fails unless every rank returns, but for those that are to be `killed`."""
    with tempfile.TemporaryDirectory() as directory:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(body, rank, size, directory, joins, settings))
            for rank in range(size)
        ]
        expected = [-9 if rank in killed else 0 for rank in range(size)]
        for process in ranks:
            process.start()
        running = {process.sentinel: rank for rank, process in enumerate(ranks)}
        while running and (ended := wait(list(running), PATIENCE.total_seconds() + 30)):
            rank = running.pop(ended[0])  # type: ignore[arg-type]
            ranks[rank].join()
            if ranks[rank].exitcode != expected[rank]:
                break
        statuses, failures = [process.exitcode for process in ranks], ""
        for process in ranks:
            process.kill()
            process.join()
        with contextlib.suppress(FileNotFoundError), open(f"{directory}/failures") as file:
            failures = file.read()
        assert statuses == expected, f"{size} ranks ended with {statuses}\n{failures}"


def on_ranks(*sizes: int, **options: Any) -> Callable[[Body], Callable[[], None]]:
    """Makes a test of a function of a rank and a size, which runs in a job of each size."""

    def decorate(body: Body) -> Callable[[], None]:
        def test() -> None:
            for size in sizes:
                run(body, size, **options)

        return test

    return decorate


def assert_equal(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
