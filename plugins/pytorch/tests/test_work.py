"""Asynchronous calls, their handles and their futures."""

import ctypes
import gc
import threading
import time
import weakref
from datetime import timedelta
from typing import Any

import jobs
import pytest
import torch
import torch.distributed as dist
from jobs import on_ranks

# Far more than a rank's buffers hold, so a call needs progress on every rank.
LARGE = 1 << 22


@on_ranks(2)
def test_data_moves_while_python_holds_the_gil(rank: int, size: int) -> None:
    data = torch.ones(LARGE)
    mark: Any = jobs.store().path + ".done"  # type: ignore[attr-defined]
    if rank == 1:
        jobs.await_signal("posted")
        dist.all_reduce(data)
        open(mark, "w").close()
        return
    work = dist.all_reduce(data, async_op=True)
    jobs.signal("posted")
    # A function called through PyDLL keeps the GIL.
    wait = f"for _ in $(seq 4000); do test -e '{mark}' && exit; sleep 0.05; done; exit 1"
    assert ctypes.PyDLL(None).system(wait.encode()) == 0
    work.wait()
    assert data.min() == 2


@on_ranks(2)
def test_a_blocking_call_lets_other_threads_run(rank: int, size: int) -> None:
    if rank == 0:
        threading.Timer(0.05, jobs.signal, ["ran"]).start()
    else:
        jobs.await_signal("ran")
    dist.barrier()


@on_ranks(2)
def test_a_handle_reports_its_state(rank: int, size: int) -> None:
    data = torch.ones(6)[::2]
    if rank == 1:
        jobs.await_signal("looked")
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        future = work.get_future()
        with pytest.raises(dist.DistBackendError, match="the wait timed out"):
            work.wait(timedelta(milliseconds=1))
        assert not work.is_completed() and not future.done()
        jobs.signal("looked")
        assert future.wait()[0] is data
    while not work.is_completed():
        time.sleep(0.001)
    assert data.tolist() == [2, 2, 2]
    assert work.wait() and work.is_success() and work.result()[0] is data
    assert work.get_future().wait()[0] is data


@on_ranks(2)
def test_a_dropped_handle_keeps_its_tensors_only_until_the_end(rank: int, size: int) -> None:
    if rank == 1:
        jobs.await_signal("dropped")
    source, output = torch.ones(LARGE), torch.zeros(2 * LARGE, 2)[:, 0]
    dist.all_gather_into_tensor(output, source, async_op=True)
    watch = weakref.ref(source)
    del source
    if rank == 0:
        gc.collect()
        assert watch() is not None
        jobs.signal("dropped")
    dist.barrier()
    assert output.min() == 1
    deadline = time.monotonic() + jobs.PATIENCE.total_seconds()
    while watch() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@on_ranks(2)
def test_a_callback_may_wait_for_another_call(rank: int, size: int) -> None:
    def again(first: Any) -> Any:
        second = dist.all_reduce(first.value()[0], async_op=True).get_future()
        return second.wait()[0]

    if rank == 1:
        jobs.await_signal("chained")
    future = dist.all_reduce(torch.ones(LARGE), async_op=True).get_future().then(again)
    jobs.signal("chained")
    assert future.wait().min() == 4


@on_ranks(3)
def test_many_calls_end_in_any_order(rank: int, size: int) -> None:
    tensors = [torch.full((1 + index % 5 * 9000,), float(index)) for index in range(200)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in works[:: 1 if rank else -1]:
        (work.get_future() if rank == 2 else work).wait()
    assert all((tensor == size * index).all() for index, tensor in enumerate(tensors))


@on_ranks(2)
def test_threads_use_their_own_groups_at_once(rank: int, size: int) -> None:
    totals: list[float] = []

    def count(group: Any) -> None:
        data = torch.ones(1000)
        for turn in range(20):
            if work := dist.all_reduce(data, group=group, async_op=turn % 2 == 0):
                work.wait()
        totals.append(data[-1].item())

    threads = [threading.Thread(target=count, args=[dist.new_group()]) for _ in range(3)]
    for thread in threads[:: 1 if rank else -1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [2**20] * 3
