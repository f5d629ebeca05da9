"""Tutti as a backend of torch.distributed: `dist.init_process_group("tutti")`.

Importing PyTorch imports this module, so it must not import PyTorch at the top.
"""

import atexit
import sys
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Makes the backend known. Importing PyTorch does this, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    import torch.distributed as dist

    if dist.is_available() and "tutti" not in dist.Backend.backend_list:
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
        # This early, so that the script's own exit handlers still find their groups.
        atexit.register(_exit)


def _create(options: Any, _backend_options: object) -> Any:
    from ._collectives import ProcessGroup

    return ProcessGroup(options)


def _exit() -> None:
    if f"{__name__}._group" in sys.modules:
        from ._group import shut_down_all

        shut_down_all()
