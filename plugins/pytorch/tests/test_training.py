"""Parallel training reaches the weights that one process does."""

import copy
from typing import Any

import torch
import torch._dynamo  # Optimizers import it, and here that happens once for all ranks.
import torch.distributed as dist
from jobs import on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

BATCH = 12


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 64), nn.Tanh(), nn.Linear(64, 5)).double()


def train(model: nn.Module, share: int = 0, shares: int = 1, tokens: bool = False) -> list[torch.Tensor]:
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), torch.Generator().manual_seed(1)
    for _ in range(4):
        inputs = torch.rand(BATCH, 7, generator=data, dtype=torch.float64).chunk(shares)[share]
        optimizer.zero_grad()
        (model((inputs * 20).long() if tokens else inputs) - 1).square().mean().backward()
        optimizer.step()
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]


@on_ranks(2, 3)
def test_ddp(rank: int, size: int) -> None:
    expected = train(network())
    choices: list[dict[str, Any]] = [
        {},
        {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
    ]
    for options in choices:
        model = network()
        # DDP must start all ranks from the weights of rank 0.
        next(model.parameters()).data += rank
        torch.testing.assert_close(train(DistributedDataParallel(model, **options), rank, size), expected)
    hooked = DistributedDataParallel(network())
    hooked.register_comm_hook(None, default_hooks.fp16_compress_hook)
    torch.testing.assert_close(train(hooked, rank, size), expected, atol=1e-3, rtol=0)


@on_ranks(2)
def test_ddp_with_sparse_gradients(rank: int, size: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 1)).double()
    expected = train(copy.deepcopy(model), tokens=True)
    torch.testing.assert_close(train(DistributedDataParallel(model), rank, size, tokens=True), expected)


@on_ranks(2)
def test_ddp_with_uneven_inputs(rank: int, size: int) -> None:
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(1 + 2 * rank):
            model(torch.ones(7).double()).sum().backward()
            optimizer.step()
    weights: list[Any] = [None] * size
    dist.all_gather_object(weights, [weight.tolist() for weight in model.parameters()])
    assert weights[0] == weights[1]


@on_ranks(2, 3)
def test_fsdp2(rank: int, size: int) -> None:
    model, mesh = network(), init_device_mesh("cpu", (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(train(model, rank, size), train(network()))


@on_ranks(4)
def test_tensor_parallelism_inside_fsdp2(rank: int, size: int) -> None:
    model, mesh = network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    torch.testing.assert_close(train(model, rank // 2, 2), train(network()))


@on_ranks(3)
def test_dtensor_redistributes(rank: int, size: int) -> None:
    mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(35.0).view(5, 7)
    tensor = distribute_tensor(whole * (rank == 0), mesh, [Shard(0)])
    for placement in (Shard(1), Replicate(), Shard(0)):
        tensor = tensor.redistribute(placements=[placement])
        assert torch.equal(tensor.full_tensor(), whole)
    summed = DTensor.from_local(whole, mesh, [Partial()]).redistribute(placements=[Shard(1)])
    assert torch.equal(summed.full_tensor(), whole * size)


@on_ranks(2)
def test_a_compiled_function_communicates(rank: int, size: int) -> None:
    @torch.compile(backend="aot_eager", fullgraph=True)
    def double_and_sum(data: torch.Tensor) -> torch.Tensor:
        doubled = data * 2
        dist.all_reduce(doubled)
        return doubled + 1

    assert double_and_sum(torch.ones(2)).tolist() == [5, 5]
