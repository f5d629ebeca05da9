"""Making and ending groups, and starting and ending processes."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import on_ranks
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.device_mesh import init_device_mesh

BACKEND = Path(__file__).parents[1]


def sum_of_ranks(group: Any = None) -> int:
    data = torch.tensor([dist.get_rank()])
    dist.all_reduce(data, group=group)
    return int(data)


def threads() -> list[str]:
    return [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]


def python(*arguments: Any) -> "subprocess.CompletedProcess[str]":
    command, limit = [sys.executable, *arguments], jobs.PATIENCE.total_seconds()
    environment = os.environ | jobs.ENVIRONMENT
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=limit, check=False
    )


@on_ranks(4)
def test_subgroups_and_meshes_share_one_context(rank: int, size: int) -> None:
    for members in ([1, 3], [0, 1, 2], [2], [1, 3]):
        group = dist.new_group(members, group_desc="some")
        if rank in members:
            assert (sum_of_ranks(group), group.group_desc) == (sum(members), "some")
            data = torch.tensor([rank])
            dist.broadcast(data, members[-1], group)
            assert data.item() == members[-1]
            dist.destroy_process_group(group)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("row", "column"))
    assert sum_of_ranks(mesh.get_group("row")) == [2, 4][rank % 2]
    assert sum_of_ranks(mesh.get_group("column")) == [1, 5][rank // 2]
    if rank >= 2:
        pair, data = dist.new_group([2, 3], use_local_synchronization=True), torch.tensor([rank])
        if rank == 2:
            assert (dist.recv(data, group=pair), data.item()) == (3, 3)
        else:
            dist.send(data, 2, pair)
    assert (sum_of_ranks(), dist.get_backend(), jobs.world().name()) == (6, "tutti", "tutti")
    assert threads().count("tutti-progress") <= 1


@on_ranks(3, joins=False)
def test_groups_mix_with_those_of_gloo(rank: int, size: int) -> None:
    for index, (outer, inner) in enumerate([("gloo", "tutti"), ("cpu:tutti,cuda:tutti", "gloo")]):
        store = PrefixStore(str(index), jobs.store())
        dist.init_process_group(outer, store=store, rank=rank, world_size=size)
        group = dist.new_group([1, 2], backend=inner)
        assert rank == 0 or sum_of_ranks(group) == 3
        assert sum_of_ranks() == 3
        dist.destroy_process_group()


@on_ranks(3, joins=False)
def test_a_store_serves_again_whatever_was_left_in_it(rank: int, size: int) -> None:
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"ranks \[1, 2\] never came"):
            jobs.join(rank, size, timeout=timedelta(milliseconds=20))
        dist.distributed_c10d._world.group_count = 0
        jobs.signal("gave up")
    jobs.await_signal("gave up")
    for _ in range(3):
        jobs.join(rank, size)
        assert sum_of_ranks() == 3
        dist.destroy_process_group()


@on_ranks(2)
def test_destroying_a_group_ends_its_work(rank: int, size: int) -> None:
    if rank == 1:
        return jobs.await_signal("aborted")
    work: Any = dist.irecv(torch.ones(1), 1)
    future = work.get_future()
    dist.distributed_c10d._abort_process_group()
    with pytest.raises(RuntimeError, match="aborted"):
        future.wait()
    jobs.signal("aborted")


def test_the_example_trains_under_torchrun() -> None:
    launch = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ran = python("-m", "torch.distributed.run", *launch, "--nproc-per-node=2", BACKEND / "ddp_example.py")
    assert ran.returncode == 0, ran.stderr
    losses = [float(line.split()[-1]) for line in ran.stdout.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2


def test_the_interpreter_exits_cleanly_with_work_in_flight(tmp_path: Path) -> None:
    ran = python(Path(__file__).with_name("exits.py"), tmp_path)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.split() == ["3", "3", "0", "0"], ran.stderr
