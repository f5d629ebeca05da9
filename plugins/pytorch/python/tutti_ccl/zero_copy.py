"""CPU tensors that the ranks on a node read in place, which saves large collectives a copy."""

# The classes that this extends have no annotations.
# mypy: disable-error-code="no-untyped-call"

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._native import Memory

__all__ = ["DistributedDataParallel", "zeros"]


def zeros(size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.zeros`, in zero-copy memory that is freed with the tensor's storage.

    The storage cannot grow, and a forked child shares it with its parent.
    """
    like = torch.empty(size, dtype=dtype, device="meta")
    if like.nbytes == 0:
        return torch.empty_like(like, device="cpu")
    memory = Memory(like.nbytes)
    # A module for Python 3.10's stable ABI cannot export a buffer itself.
    exporter: Any = (ctypes.c_char * like.nbytes).from_address(memory.address)
    exporter.owner = memory
    return torch.frombuffer(exporter, dtype=like.dtype).resize_(like.shape)


class _Buckets(TorchDispatchMode):
    """While it is active, new flat CPU tensors of floats are zero-copy."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_flat = func is torch.ops.aten.empty.memory_format and result.is_cpu and result.dim() == 1
        if is_flat and result.is_floating_point():
            return zeros(result.shape, result.dtype)
        return result


class DistributedDataParallel(torch.nn.parallel.DistributedDataParallel):
    """PyTorch's class, with the gradient buckets of a CPU model in zero-copy memory."""

    # Only a backend in C++ may give DDP an allocator, so this catches the allocations where DDP makes them.

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> None:
        with _Buckets():
            super()._ddp_init_helper(*args, **kwargs)

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._has_rebuilt_buckets or (self.find_unused_parameters and not self.static_graph):
            return super()._pre_forward(*inputs, **kwargs)
        with _Buckets():
            return super()._pre_forward(*inputs, **kwargs)
