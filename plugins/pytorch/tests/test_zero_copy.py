"""Tensors in zero-copy memory."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import assert_equal, on_ranks
from tutti_ccl import zero_copy


def is_zero_copy(address: int) -> bool:
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "tutti-heap" in line]
    ranges = [[int(bound, 16) for bound in line.split()[0].split("-")] for line in lines]
    return any(start <= address < end for start, end in ranges)


@on_ranks(1, joins=False)
def test_zeros_is_like_that_of_torch(rank: int, size: int) -> None:
    for shape in (5, (), (3, 0), [2, 3, 4]):
        for dtype in (None, torch.bool, torch.bfloat16, torch.complex128):
            tensor = zero_copy.zeros(shape, dtype)
            assert_equal(tensor, torch.zeros(shape, dtype=dtype))
            assert is_zero_copy(tensor.data_ptr()) == (tensor.numel() > 0)
    with pytest.raises(MemoryError, match="the machine has"):
        zero_copy.zeros(1 << 58)
    with pytest.raises(RuntimeError, match="negative"):
        zero_copy.zeros((-1, -1))


@on_ranks(1, joins=False)
def test_memory_is_freed_with_the_storage(rank: int, size: int) -> None:
    storage = zero_copy.zeros(1000).fill_(1).untyped_storage()
    address = storage.data_ptr()
    assert is_zero_copy(address)
    assert_equal(torch.empty(0).set_(storage), torch.ones(1000))
    del storage
    assert not is_zero_copy(address)


@on_ranks(2, 3)
def test_ranks_may_mix_memories(rank: int, size: int) -> None:
    ramp = torch.arange(300_001)
    for is_async in (False, True):
        tensor = ramp.clone() if rank == 2 else zero_copy.zeros(ramp.shape, ramp.dtype).copy_(ramp)
        if work := dist.all_reduce(tensor.add_(rank), async_op=is_async):
            work.wait()
        assert_equal(tensor, ramp * size + sum(range(size)))
