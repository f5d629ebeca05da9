"""Deaths, mismatches, timeouts and Ctrl-C are exceptions."""

import os
import re
import signal
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import on_ranks
from torch.nn.parallel import DistributedDataParallel

DIED = r"rank 2 \(host .*, pid \d+\) died"


@on_ranks(3, killed=[2], UCC_ON_ERROR="abort")
def test_a_death_is_named_however_the_call_is_awaited(rank: int, size: int) -> None:
    survivors, model = dist.new_group([0, 1]), DistributedDataParallel(torch.nn.Linear(2, 2))
    data = torch.ones(4)
    if rank == 2:
        jobs.await_signal("0 posted")
        jobs.await_signal("1 posted")
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(data, async_op=True)
    future = work.get_future()
    jobs.signal(f"{rank} posted")
    for call in (
        future.wait,
        work.wait,
        lambda: work.get_future().wait(),
        lambda: dist.all_reduce(data),
        lambda: dist.recv(data, 2),
        lambda: model(torch.ones(2)).sum().backward(),
    ):
        with pytest.raises(RuntimeError, match=DIED):
            call()
    assert isinstance(work.exception(), dist.DistBackendError) and not work.is_success()
    data = torch.ones(1)
    dist.all_reduce(data, group=survivors)
    assert data.item() == 2


@on_ranks(2)
def test_mismatched_calls_are_shown(rank: int, size: int) -> None:
    data = torch.ones(4)
    calls: list[Callable[[Any], object]] = [
        lambda group: dist.all_reduce(torch.ones(4 + rank), group=group),
        lambda group: dist.all_reduce(data.int() if rank else data, group=group),
        lambda group: dist.all_reduce(data, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, group),
        lambda group: dist.barrier(group) if rank else dist.all_reduce(data, group=group),
    ]
    for call in calls:
        with pytest.raises(dist.DistBackendError, match="mismatched calls.*allreduce of 16 bytes"):
            call(dist.new_group())
    dist.barrier()


@on_ranks(3)
def test_a_timeout_names_the_call_and_the_late_rank(rank: int, size: int) -> None:
    brief, data = timedelta(milliseconds=30), torch.ones(2)
    group, other = dist.new_group([0, 2], timeout=brief), dist.new_group([0, 2])
    opts: Any = dist.AllreduceOptions()
    opts.timeout, opts.asyncOp = brief, False
    late = r"Timed out waiting 30ms for rank 1 \(host .*\) is alive.* at .*test_failures.py:\d+"
    calls: list[tuple[str, Callable[[], object]]] = [
        (f"all_reduce: .*{late}", lambda: dist.all_reduce(data, group=group)),
        (
            f"all_reduce: .*{late}",
            lambda: dist.all_reduce(data, group=group, async_op=True).get_future().wait(),
        ),
        (
            f"all_gather: .*{late}",
            lambda: dist.all_gather([data, data + 1], data, group, async_op=True).wait(),
        ),
        (f"Tutti: recv from rank 1 with tag 7: {late}", lambda: dist.recv(data, 2, group, tag=7)),
        (
            f"Tutti: send to rank 1 with tag 8: {late}",
            lambda: dist.send(torch.ones(1 << 22), 2, group, tag=8),
        ),
        (
            "recv from any rank with tag 1: Timed out waiting 30ms",
            lambda: dist.recv(data, group=group, tag=1),
        ),
        (late, lambda: other.allreduce([data], opts)),
        (late, lambda: (other.set_timeout(brief), other.barrier().wait())),
    ]
    dist.barrier()
    for message, call in calls if rank == 0 else []:
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.barrier()


def test_a_stall_report_shows_the_line_of_the_last_call(capfd: pytest.CaptureFixture[str]) -> None:
    def body(rank: int, size: int) -> None:
        data = torch.ones(1)
        dist.all_reduce(data)  # The last call.
        if rank == 0:
            dist.all_reduce(data)
        elif rank == 1:
            work = dist.all_reduce(data, async_op=True)
            dist.recv(torch.ones(1), 2)
            work.wait()
        else:
            deadline = time.monotonic() + jobs.PATIENCE.total_seconds()
            while Path("/proc/self/fd/2").read_text().count("stall:") < 2:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            dist.all_reduce(data)
            dist.send(data, 1)

    jobs.run(body, 3, UCC_STALL_TIMEOUT="1")
    lines = [line.endswith("# The last call.") for line in Path(__file__).read_text().splitlines()]
    late = rf"\s+rank 2 \(host .* at {re.escape(__file__)}:{lines.index(True) + 1}\n"
    errors = capfd.readouterr().err
    assert re.search(f"never entered it: rank 2{late}", errors), errors
    assert re.search(f"stall: recv from rank 2 with tag 0 has waited 1s{late}", errors), errors


@on_ranks(2)
def test_a_call_behind_a_failed_one_fails_on_every_rank(rank: int, size: int) -> None:
    data, group = torch.ones(2), dist.new_group(timeout=timedelta(milliseconds=30))
    if rank == 0:
        first = dist.all_reduce(data, group=group, async_op=True)
        second = dist.all_reduce(data, async_op=True)
        with pytest.raises(dist.DistBackendError, match="Timed out"):
            first.wait()
    else:
        second = dist.all_reduce(data, async_op=True)
    with pytest.raises(dist.DistBackendError, match="an earlier all_reduce on its tensors has failed"):
        second.wait()
    dist.barrier()


@on_ranks(2)
def test_ctrl_c_interrupts_a_call_and_the_peer_hears_of_it(rank: int, size: int) -> None:
    data, group = torch.ones(2), dist.new_group()
    if rank == 1:
        jobs.await_signal("interrupted")
        dist.send(data * 5, 0)
        with pytest.raises(dist.DistBackendError, match="rank 0 .* gave up: it was interrupted"):
            dist.all_reduce(torch.ones(1 << 22), group=group)
        dist.barrier()
        return

    def interrupt_if_waiting(number: int, frame: FrameType | None) -> None:
        """Raises once two signals in a row have found the backend at one instruction: its wait."""
        assert frame
        if frame.f_code.co_name in ("_run", "block") and frame.f_lasti == last[0]:
            raise KeyboardInterrupt
        last[0] = frame.f_lasti

    last = [-1]
    signal.signal(signal.SIGALRM, interrupt_if_waiting)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    with pytest.raises(KeyboardInterrupt):
        dist.all_reduce(torch.ones(1 << 22), group=group)
    work: Any = dist.irecv(data, 1)
    with pytest.raises(KeyboardInterrupt):
        work.wait()
    signal.setitimer(signal.ITIMER_REAL, 0)
    jobs.signal("interrupted")
    assert work.wait() and data.tolist() == [5, 5]
    dist.barrier()
