"""Collectives from mpi4py, which loads its MPI late and calls the large-count functions wherever it finds them."""

from array import array
from contextlib import suppress

from mpi4py import MPI  # type: ignore[import-not-found]

world = MPI.COMM_WORLD
rank, size = world.rank, world.size

total = array("d", [0.0])
world.Allreduce(array("d", [1.5]), total)
assert total[0] == 1.5 * size

counts = [peer + 1 for peer in range(size)]
gathered = array("i", [0] * sum(counts))
world.Allgatherv(array("i", [rank] * (rank + 1)), [gathered, counts])
assert list(gathered) == [peer for peer in range(size) for _ in range(peer + 1)]

# One rank alone leaves these to the MPI, which may need its counts narrowed.
alone = array("i", [0, 0])
MPI.COMM_SELF.Alltoallv([array("i", [7]), [1], [0], MPI.INT], [alone, [1], [1], MPI.INT])
assert list(alone) == [0, 7]


def keep_first(first: memoryview, second: memoryview, _: object) -> None:
    second[:] = first


lowest = array("i", [rank + 3])
world.Allreduce(MPI.IN_PLACE, lowest, MPI.Op.Create(keep_first, commute=False))
assert lowest[0] == 3

# The front exports this function, so it must say for an older MPI that there is none.
with suppress(NotImplementedError):
    MPI.COMM_SELF.Barrier_init().Free()

assert world.allgather({"rank": rank}) == [{"rank": peer} for peer in range(size)]
if rank == 0:
    print("expecting 5")
