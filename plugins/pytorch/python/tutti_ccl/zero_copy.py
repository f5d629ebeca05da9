"""CPU tensors that the ranks on a node read in place, which saves large collectives a copy."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import Memory

__all__ = ["zeros"]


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
