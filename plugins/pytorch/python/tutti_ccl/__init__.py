"""Tutti as a backend of torch.distributed: `dist.init_process_group("tutti")`, or in the place of Gloo.

Importing PyTorch imports this module, so it must not import PyTorch at the top.
"""

import atexit
import os
import sys
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Makes the backend known. Importing PyTorch does this, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    import torch.distributed as dist

    if not dist.is_available() or "tutti" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
    # This early, so that the script's own exit handlers still find their groups.
    atexit.register(_exit)

    if _has_python_backends():
        # A group holds one backend of each type, so CUSTOM would clash with any other plugin in it.
        dist.Backend.backend_type_map["tutti"] = dist.ProcessGroup.BackendType.UCC
    if os.environ.get("TUTTI_REPLACE_GLOO", "").lower() not in ("", "0", "n", "no", "false"):
        _replace_gloo()


def _has_python_backends() -> bool:
    import torch

    return bool(torch.__version__ >= "2.14")


def _replace_gloo() -> None:
    from torch.distributed import Backend, BackendConfig, ProcessGroup

    devices = Backend.backend_capability["gloo"]
    if _has_python_backends():
        Backend.register_backend("gloo", _create_for_gloo, extended_api=True, devices=devices)
        # Not GLOO, because DDP casts a backend of that type to Gloo's C++ class.
        Backend.backend_type_map["gloo"] = ProcessGroup.BackendType.UCC
        Backend.backend_type_map["tutti"] = ProcessGroup.BackendType.CUSTOM
        return

    # Older releases make Gloo without a look at the registry, so they are told another name.
    def get_device_backend_map(config: Any) -> Any:
        names = config.device_backend_map
        return {device: "tutti_gloo" if name == "gloo" else name for device, name in names.items()}

    Backend.register_backend("tutti_gloo", _create_for_gloo, extended_api=True, devices=devices)
    Backend.backend_list.remove("tutti_gloo")
    BackendConfig.get_device_backend_map = get_device_backend_map  # type: ignore[method-assign, assignment]


def _create(options: Any, _backend_options: object, name: str = "tutti") -> Any:
    if _has_python_backends():
        from . import _backend

        return _backend.create(name, options)
    from . import _process_group

    return _process_group.create(name, options)


def _create_for_gloo(options: Any, backend_options: object) -> Any:
    from . import _gloo

    return _gloo.replace(options, lambda: _create(options, backend_options, "gloo"))


def _exit() -> None:
    if f"{__name__}._communicator" in sys.modules:
        from ._communicator import shut_down_all

        shut_down_all()
