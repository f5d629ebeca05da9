"""The collectives of a process group. Each describes a batch, and launches it."""

# PyTorch's stubs give each method overloads that only its C++ bindings have.
# mypy: disable-error-code="override, assignment"

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, BarrierOptions, BroadcastOptions
from torch.distributed import ReduceOp

from . import _functional, _reductions
from ._batch import NOTHING, Batch, Side, block, split
from ._group import BARRIER, Group, only
from ._native import Collective
from ._reductions import DIRECT_ALLREDUCES
from ._work import Finished

_ALLGATHER, _ALLGATHERV = Collective("allgather"), Collective("allgatherv")
_ALLTOALL, _ALLTOALLV = Collective("alltoall"), Collective("alltoallv")
_GATHER, _GATHERV = Collective("gather"), Collective("gatherv")
_BCAST, _SCATTERV = Collective("bcast"), Collective("scatterv")

_DONE = Finished([])
_UNSET = AllreduceOptions().timeout
_STRIDED = torch.strided


def _op(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else opts.reduceOp


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


def _check_dtypes(first: Tensor, others: Sequence[Tensor]) -> None:
    for other in others:
        if other.dtype is not first.dtype:
            raise ValueError(f"a call's tensors must share a dtype, not {first.dtype} and {other.dtype}")


class ProcessGroup(Group):
    """What `dist.init_process_group("tutti")` and `dist.new_group` make."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        _functional.repair()

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Finished:
        if type(tensors) is not list:
            tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if type(opts) is not AllreduceOptions:
            op, opts = opts, AllreduceOptions()
            opts.reduceOp = ReduceOp.SUM if op is None else op
        tensor = only(tensors)
        # The commonest call goes without a batch, which would double its cost.
        if (
            type(tensor) is Tensor
            and not opts.asyncOp
            and (collective := DIRECT_ALLREDUCES.get((tensor.dtype, hash(opts.reduceOp))))
            and tensor.is_cpu
            and tensor.layout is _STRIDED
            and tensor.is_contiguous()
            and not tensor.is_neg()
            and opts.timeout == _UNSET
        ):
            data = (tensor.data_ptr(), tensor.nbytes)
            self._team.run(collective, data, data, 0, self._timeout)
            return _DONE
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Finished:
        batch, op = Batch(tensors), _op(opts)
        for tensor in tensors:
            _reductions.add_in_place(batch, "allreduce", tensor, op, 0, True)
        return self._launch(batch, tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Finished:
        """Gathers every rank's entries. It blocks, because their numbers must be known first."""
        if opts.reduceOp != ReduceOp.SUM:
            raise ValueError("sparse tensors are reduced only with ReduceOp.SUM")
        blocking = AllgatherOptions()
        blocking.asyncOp, blocking.timeout = False, opts.timeout

        def gather(rows: Tensor, counts: list[int]) -> Tensor:
            everyone = rows.new_empty((sum(counts), *rows.shape[1:]))
            self.allgather([list(everyone.split_with_sizes(counts))], [rows], blocking)
            return everyone

        own = tensor.detach().coalesce()
        counts = gather(torch.tensor([own._nnz()], device=own.device), [1] * self._size).tolist()
        indices, values = gather(own.indices().t(), counts), gather(own.values(), counts)
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Finished([tensor])

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Finished:
        batch, root = Batch(tensors), _root(opts)
        _reductions.add_in_place(batch, "reduce", only(tensors), _op(opts), root, root == self._rank)
        return self._launch(batch, tensors, opts)

    def broadcast(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Finished:
        if isinstance(tensors, Tensor):
            tensors, root, opts = [tensors], opts, BroadcastOptions()
            opts.rootRank = root
        batch, root, tensor = Batch(tensors), _root(opts), only(tensors)
        data = block(batch.input(tensor) if root == self._rank else batch.output(tensor))
        batch.add(_BCAST, data, data, root)
        return self._launch(batch, tensors, opts)

    def allgather(self, output_tensors: list[Any], input_tensors: Any, opts: Any = None) -> Finished:
        if isinstance(input_tensors, Tensor):
            output_tensors, input_tensors = [output_tensors], [input_tensors]
        return self._allgather_lists([only(output_tensors)], [only(input_tensors)], opts)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> Finished:
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise ValueError(f"each rank's list of outputs must have {len(input_list)} tensors")
        by_input = [[outputs[index] for outputs in output_lists] for index in range(len(input_list))]
        return self._allgather_lists(by_input, input_list, opts)

    def _allgather_lists(self, lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Finished:
        results = [output for outputs in lists for output in outputs]
        batch = Batch(inputs + results)
        for outputs, tensor in zip(lists, batch.inputs_apart(inputs, results)):
            self._check_list(outputs, tensor)
            batch.add(_ALLGATHERV, block(tensor), batch.output_blocks(outputs))
        return self._launch(batch, results, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Finished:
        batch = Batch(outputs + inputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._check_whole(output, tensor)
            batch.add(_ALLGATHER, block(batch.input(tensor)), block(batch.output(output)))
        return self._launch(batch, outputs, opts)

    def gather(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], opts: Any = None
    ) -> Finished:
        root, tensor = _root(opts), only(input_tensors)
        outputs = only(output_tensors) if root == self._rank else []
        batch = Batch([tensor, *outputs])
        target: Side = NOTHING
        if root == self._rank:
            self._check_list(outputs, tensor)
            target = batch.output_blocks(outputs)
        batch.add(_GATHERV, block(batch.inputs_apart([tensor], outputs)[0]), target, root)
        return self._launch(batch, outputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        batch, root, target = Batch([output, input]), _root(opts), NOTHING
        if root == self._rank:
            self._check_whole(output, input)
            target = block(batch.output(output))
        batch.add(_GATHER, block(batch.input(input)), target, root)
        return self._launch(batch, [output], opts)

    def scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None
    ) -> Finished:
        root, output = _root(opts), only(output_tensors)
        inputs = only(input_tensors) if root == self._rank else []
        batch = Batch([output, *inputs])
        source: Side = NOTHING
        if root == self._rank:
            self._check_list(inputs, output)
            source = batch.input_blocks(inputs, [output])
        batch.add(_SCATTERV, source, block(batch.output(output)), root)
        return self._launch(batch, output_tensors, opts)

    def reduce_scatter(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], opts: Any = None
    ) -> Finished:
        output, inputs = only(output_tensors), only(input_tensors)
        batch = Batch([output, *inputs])
        self._check_list(inputs, output)
        _reductions.add_scattered_list(batch, output, inputs, _op(opts))
        return self._launch(batch, output_tensors, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Finished:
        batch, op = Batch(outputs + inputs), _op(opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._check_whole(tensor, output)
            _reductions.add_scattered(batch, output, tensor, op)
        return self._launch(batch, outputs, opts)

    def alltoall(
        self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: Any = None
    ) -> Finished:
        batch = Batch(output_tensors + input_tensors)
        self._check_length(output_tensors)
        self._check_list(input_tensors, output_tensors[self._rank])
        _check_dtypes(input_tensors[0], output_tensors)
        source = batch.input_blocks(input_tensors, output_tensors)
        batch.add(_ALLTOALLV, source, batch.output_blocks(output_tensors))
        return self._launch(batch, output_tensors, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Finished:
        batch = Batch([output, input])
        _check_dtypes(output, [input])
        sent, received = self._counts(input, input_split_sizes), self._counts(output, output_split_sizes)
        [source], target = batch.inputs_apart([input], [output]), batch.output(output)
        if output_split_sizes or input_split_sizes:
            batch.add(_ALLTOALLV, split(source, sent), split(target, received))
        else:
            batch.add(_ALLTOALL, block(source), block(target))
        return self._launch(batch, [output], opts)

    def barrier(self, opts: Any = None) -> Finished:
        """A blocking barrier first lets the group's earlier collectives end, as Gloo's does."""
        if opts is not None and not opts.asyncOp:
            for work in self._session.pending_on(self._team):
                if not work.is_message:
                    work.block()
            self._streams.raise_failure()
        batch = Batch([])
        batch.add(BARRIER, NOTHING, NOTHING)
        return self._launch(batch, [], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        opts = BarrierOptions()
        opts.asyncOp, opts.timeout = False, timeout or _UNSET
        self.barrier(opts)

    # The names that PyTorch 2.11 calls.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _check_length(self, tensors: list[Tensor]) -> None:
        if len(tensors) != self._size:
            raise ValueError(f"the list has {len(tensors)} tensors, but the group has {self._size} ranks")

    def _check_list(self, tensors: list[Tensor], own: Tensor) -> None:
        """Checks a list with a tensor for each rank, against this rank's own."""
        self._check_length(tensors)
        _check_dtypes(own, tensors)
        if (listed := tensors[self._rank].numel()) != own.numel():
            raise ValueError(f"tensor {self._rank} of the list has {listed} elements, not {own.numel()}")

    def _check_whole(self, whole: Tensor, part: Tensor) -> None:
        _check_dtypes(whole, [part])
        if whole.numel() != part.numel() * self._size:
            raise ValueError(
                f"{whole.numel()} elements are not {part.numel()} for each of {self._size} ranks"
            )

    def _counts(self, tensor: Tensor, splits: list[int]) -> list[int]:
        """The elements for each rank, given the rows for each or none for equal shares."""
        rows = tensor.shape[0] if tensor.dim() else 1
        if not splits and rows % self._size:
            raise ValueError(f"{rows} rows do not divide among {self._size} ranks")
        splits = splits or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"the split sizes {splits} do not share {rows} rows among {self._size} ranks")
        width = math.prod(tensor.shape[1:])
        return [int(count) * width for count in splits]
