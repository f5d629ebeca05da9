"""From tensors of any layout to the dense blocks that Tutti takes."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._native import Collective

Block = tuple[int, int]
Side = Block | list[Block]
Step = tuple[Collective, Side, Side, int]

NOTHING: Block = (0, 0)
_HOST = torch.device("cpu")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_dense(tensor: Tensor) -> bool:
    """Whether its bytes are its elements in order. A subclass may have no bytes of its own."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
    )


def block(tensor: Tensor) -> Block:
    return tensor.data_ptr(), tensor.nbytes


def split(whole: Tensor, counts: Sequence[int]) -> list[Block]:
    """The blocks of a dense tensor that hold these numbers of elements."""
    lengths = [count * whole.itemsize for count in counts]
    return list(zip(itertools.accumulate(lengths, initial=whole.data_ptr()), lengths))


class Batch:
    """The collectives of one call, with the tensors that they borrow and the copies that follow them."""

    __slots__ = ("_copies", "device", "held", "steps")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Checks that the call's `tensors` can go together."""
        self.device = device = tensors[0].device if tensors else _HOST
        if device != _HOST and device.type not in ("cpu", "cuda"):
            raise ValueError(f"Tutti serves CPU and CUDA tensors, not those on {device}")
        for tensor in tensors:
            if tensor.device != device:
                raise ValueError(f"a call's tensors must share a device, not {device} and {tensor.device}")
            if tensor.layout is not torch.strided:
                raise ValueError(f"this call takes no tensor of layout {tensor.layout}")
        self.steps: list[Step] = []
        self.held = list(tensors)
        self._copies: list[tuple[Tensor, Tensor]] = []

    def add(self, collective: Collective, source: Side, target: Side, root: int = 0) -> None:
        self.steps.append((collective, source, target, root))

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.held.append(tensor)
        return tensor

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A dense copy that the call may overwrite."""
        copy = self.scratch(tensor.shape, dtype or tensor.dtype)
        copy.copy_(tensor.detach())
        return copy

    def pack(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """A flat copy of the tensors, one after another."""
        flat, parts = self._flat(tensors, dtype)
        for part, tensor in zip(parts, tensors):
            part.copy_(tensor.detach())
        return flat

    def input(self, tensor: Tensor) -> Tensor:
        return tensor if is_dense(tensor) else self.copy(tensor)

    def output(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A dense tensor whose contents end up in `tensor`."""
        if is_dense(tensor) and dtype in (None, tensor.dtype):
            return tensor
        return self.deliver_to(tensor, self.scratch(tensor.shape, dtype or tensor.dtype))

    def deliver_to(self, tensor: Tensor, stand_in: Tensor) -> Tensor:
        self._copies.append((tensor, stand_in))
        return stand_in

    def inputs_apart(self, tensors: Sequence[Tensor], outputs: Iterable[Tensor]) -> list[Tensor]:
        """Dense inputs that writing the outputs cannot change."""
        written = {output.untyped_storage().data_ptr() for output in outputs if is_dense(output)}
        return [
            tensor
            if is_dense(tensor) and tensor.untyped_storage().data_ptr() not in written
            else self.copy(tensor)
            for tensor in tensors
        ]

    def input_blocks(self, tensors: Sequence[Tensor], outputs: Iterable[Tensor]) -> list[Block]:
        if self._needs_one_allocation():
            return split(self.pack(tensors, tensors[0].dtype), [tensor.numel() for tensor in tensors])
        return [block(tensor) for tensor in self.inputs_apart(tensors, outputs)]

    def output_blocks(self, tensors: Sequence[Tensor]) -> list[Block]:
        if self._needs_one_allocation():
            flat, parts = self._flat(tensors, tensors[0].dtype)
            self._copies.extend(zip(tensors, parts))
            return split(flat, [tensor.numel() for tensor in tensors])
        return [block(self.output(tensor)) for tensor in tensors]

    def has_stand_ins(self) -> bool:
        return bool(self._copies)

    def deliver(self) -> None:
        """Copies the results from their stand-ins, which may happen on another thread."""
        if self._copies:
            # Only in this mode may both a leaf that requires grad and an inference tensor be written.
            with torch.inference_mode():
                for tensor, stand_in in self._copies:
                    tensor.copy_(stand_in)

    def _needs_one_allocation(self) -> bool:
        """A peer maps a side on a GPU as a whole, so its blocks cannot lie anywhere."""
        return self.device.type == "cuda"

    def _flat(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        counts = [tensor.numel() for tensor in tensors]
        flat = self.scratch([sum(counts)], dtype)
        return flat, [part.view(tensor.shape) for part, tensor in zip(flat.split_with_sizes(counts), tensors)]
