"""Makes up for what PyTorch does not pass on to a backend that is written in Python.

It wraps each `Work` in a C++ holder. In 2.14 that passes on only `wait` and `get_future`, so `is_completed`
would stay false and `recv` could not tell its source. Later releases still keep `is_success` and `exception`.
No binding leads from a holder to what it holds, so `get_future` is used to find it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ._collectives import Collectives
from ._work import Finished, probe

_QUERIES = ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank")
_UNKNOWN = dist.Work()._get_op_type()  # type: ignore[attr-defined]


def _held_by(handle: Any) -> Finished | None:
    # The handles of Gloo and NCCL have a known type, and are left alone.
    if type(handle) is not dist.Work or handle._get_op_type() != _UNKNOWN:  # type: ignore[attr-defined]
        return None
    found: list[Finished] = []
    probe.found = found
    try:
        handle.get_future()
    except RuntimeError:
        pass
    finally:
        probe.found = None
    return found[0] if found else None


def _forward(name: str, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def query(handle: Any) -> Any:
        work = _held_by(handle)
        return original(handle) if work is None else getattr(work, name)()

    return query


def _backend_for(group: Any, tensor: Tensor) -> Collectives | None:
    if tensor.device.type not in map(str, group._device_types):
        return None
    backend = group._get_backend(tensor.device)
    return backend if isinstance(backend, Collectives) else None


def _forward_gather(original: Callable[..., Any]) -> Callable[..., Any]:
    def gather_single(group: Any, output: Tensor, input: Tensor, *opts: Any, **keywords: Any) -> Any:
        if backend := _backend_for(group, input):
            return backend.gather_single(output, input, *opts, **keywords)
        return original(group, output, input, *opts, **keywords)

    return gather_single


def _keep_lazy_views(operator: Any) -> Callable[..., Any]:
    """The dispatcher would pass on a copy of a negated or conjugated view, and the result would be lost."""
    position = [argument.name for argument in operator._schema.arguments].index("process_group")
    keys: Any = torch._C.DispatchKey
    lazy = torch._C.DispatchKeySet(keys.Negative) | torch._C.DispatchKeySet(keys.Conjugate)

    def kernel(*arguments: Any) -> Any:
        first = next(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        if _backend_for(dist.ProcessGroup.unbox(arguments[position]), first):
            with torch._C._ExcludeDispatchKeyGuard(lazy):
                return operator(*arguments)
        return operator(*tree_map_only(Tensor, lambda view: view.resolve_neg().resolve_conj(), arguments))

    return kernel


@functools.cache
def install() -> object:
    """Only a process that has made a backend of Tutti gets them. The cache keeps the library alive."""
    if torch.__version__ < "2.16":
        group: Any = dist.ProcessGroup
        group.gather_single = _forward_gather(group.gather_single)
    for name in _QUERIES:
        setattr(dist.Work, name, _forward(name, getattr(dist.Work, name)))
    library: Any = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::") and qualified.endswith("_"):
            name = qualified.removeprefix("c10d::")
            kernel = _keep_lazy_views(getattr(torch.ops.c10d, name).default)
            for key in ("Negative", "Conjugate"):
                library.impl(name, kernel, key)
    return library
