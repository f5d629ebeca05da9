"""Serves a group that asked for Gloo, or leaves it to Gloo where Tutti cannot."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ._errors import SetupFailed


@functools.cache
def _say_once(message: str) -> None:
    print(f"Tutti: {message}", file=sys.stderr, flush=True)


def replace(options: Any, create: Callable[[], Any]) -> Any:
    """Both reasons to keep Gloo hold on all ranks alike."""
    is_first = options.group_rank == 0 and (not dist.is_initialized() or dist.get_rank() == 0)
    reconfigures = getattr(options, "enable_reconfigure", False)
    try:
        if reconfigures:
            raise SetupFailed("Tutti cannot reconfigure a group")
        backend = create()
    except SetupFailed as failure:
        if options.group_rank == 0:
            _say_once(f"leaving a group to Gloo: {failure}")
        extras: Any = {"enable_reconfigure": True} if reconfigures else {}
        backend = dist.ProcessGroupGloo(
            options.store, options.group_rank, options.group_size, timeout=options.timeout, **extras
        )
        backend.options.global_ranks_in_group = options.global_ranks_in_group
        backend.options.group_name = options.group_id
    else:
        if is_first:
            _say_once("serving the groups that ask for Gloo, because TUTTI_REPLACE_GLOO is set")
    return backend
