"""Events for PyTorch's profiler, such as `tutti:all_reduce`."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.futures import Future


@functools.cache
def _other_thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "tutti-profiler")


def begin(title: str, tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Starts an event, and gives what ends it."""
    event = torch.autograd._record_function_with_args_enter(title, *tensors)  # type: ignore[attr-defined]
    ended: Future[None] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    # Calls overlap the caller's operators. The profiler takes an event for asynchronous, and so keeps
    # it out of their tree, only if it ends on another thread.
    return lambda: _other_thread(os.getpid()).submit(ended.set_result, None).result()
