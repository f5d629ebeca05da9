"""For PyTorch 2.11 to 2.13, where only a whole process group can be written in Python.

The group passes each call to Tutti or, by its tensors' device, to a group of the other backends.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from ._collectives import Collectives
from ._communicator import Membership
from ._errors import SetupFailed

_CALLS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "alltoall_base", "send", "recv", "recv_anysource", "monitored_barrier"),
    *("_start_coalescing", "_end_coalescing"),
    *("all_gather_single", "all_gather_single_coalesced", "all_to_all_single", "gather_single"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)


def create(name: str, options: Any) -> "ProcessGroup":
    # PyTorch stops making backends once it is given a group, and does not say which it had left to make.
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    helper = frame.f_locals
    try:
        backend = _Backend(name, Membership.of(options))
    except SetupFailed:
        # Gloo may take over, and will be registered as a plugin.
        if helper["pg"].name() == "gloo":
            helper["pg"]._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        raise
    names = helper["backend_config"].device_backend_map
    own = [device for device in names if names[device] == name]
    others = {device: names[device] for device in names if device not in own}
    _repair_functional_collectives()
    return ProcessGroup(backend, own, _other_backends(others, helper))


def _other_backends(names: dict[str, str], helper: dict[str, Any]) -> dict[str, Any]:
    """The group that serves each of the other devices."""
    groups = {device.type: helper["pg"] for device in helper["pg"]._device_types}
    if missing := [device for device in names if device not in groups]:
        new_group: Any = distributed_c10d._new_process_group_helper
        group, _ = new_group(
            *(helper["group_size"], helper["group_rank"], helper["global_ranks_in_group"]),
            ",".join(f"{device}:{names[device]}" for device in missing),
            *(helper["store"], f"{helper['group_name']}:others"),
            **{key: helper[key] for key in ("backend_options", "timeout", "device_id", "group_desc")},
        )
        # It lives and ends with our group, so PyTorch must not list it.
        world = distributed_c10d._world
        for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
            table.pop(group)
        for listed in world.tags_to_pg.values():
            listed[:] = [other for other in listed if other is not group]
        c10d._unregister_process_group(group.group_name)
        groups |= dict.fromkeys(missing, group)
    return groups


def _device_type(arguments: Iterable[Any]) -> str | None:
    for argument in arguments:
        if isinstance(argument, list):
            found = _device_type(argument)
        else:
            device = argument if isinstance(argument, torch.device) else getattr(argument, "device", None)
            found = device.type if device else None
        if found:
            return found
    return None


class _Backend(Collectives):
    """What `_get_backend` gives. `_set_pg_timeout` passes over anything that is not Gloo or NCCL."""

    supports_splitting = supports_coalescing = False
    __class__ = property(lambda _: dist.ProcessGroupGloo)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, backend: _Backend, devices: list[str], others: dict[str, Any]) -> None:
        membership = backend.membership
        super().__init__(membership.rank, membership.size)  # type: ignore[call-arg]
        self._backend, self._devices, self._others = backend, devices, others
        self._parts = [backend, *set(others.values())]
        self._name, self._description = membership.name, ""
        for call in _CALLS:
            setattr(self, call, functools.partial(self._route, call) if others else getattr(backend, call))

    def _route(self, call: str, *arguments: Any, **keywords: Any) -> Any:
        device = _device_type([*arguments, *keywords.values()]) or "cpu"
        method: Callable[..., Any] = getattr(self._others.get(device, self._backend), call)
        return method(*arguments, **keywords)

    def shutdown(self) -> None:
        for part in self._parts:
            part.shutdown()

    def abort(self) -> None:
        for part in self._parts:
            part.abort()

    def set_timeout(self, timeout: Any) -> None:
        for part in self._parts:
            part.set_timeout(timeout)

    def getBackendName(self) -> str:
        # Never "gloo", for which DDP would look for Gloo's C++ class.
        return "tutti"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._backend.membership.store

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in [*self._devices, *self._others]]

    def _get_backend(self, device: torch.device) -> Any:
        other = self._others.get(device.type)
        return self._backend if other is None else other._get_backend(device)


def _all_gather_into_tensor_out(input: Tensor, group_size: int, group: Any, *, out: Tensor) -> Tensor:
    """Does what PyTorch's kernel does, for a group of any backend, but by way of Python."""
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)  # type: ignore[arg-type]
    c10d._register_work(out, group._allgather_base(out, input.contiguous()))
    return out


@functools.cache
def _repair_functional_collectives() -> object:
    """Replaces a kernel that goes past a group written in Python. The cache keeps the library alive."""
    if hasattr(dist.ProcessGroup, "all_gather_single"):
        return None
    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for key in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, key)  # type: ignore[no-untyped-call]
    return library
