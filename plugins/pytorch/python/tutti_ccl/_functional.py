"""A functional collective that older PyTorch releases route past a group written in Python."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d


def _all_gather_into_tensor_out(input: Tensor, group_size: int, group: Any, *, out: Tensor) -> Tensor:
    """Does what PyTorch's kernel does, for a group of any backend, but by way of Python."""
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
    c10d._register_work(out, group._allgather_base(out, input.contiguous()))
    return out


@functools.cache
def repair() -> object:
    """The cache keeps the library alive, and with it the kernels."""
    if hasattr(dist.ProcessGroup, "all_gather_single"):
        return None
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for key in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, key)  # type: ignore[no-untyped-call]
    return library
