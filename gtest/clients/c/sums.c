/* An MPI program that knows nothing of Tutti, and checks blocking sums of integers. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 100 };

int main(int argc, char **argv)
{
    int rank, size, mine[COUNT], sums[COUNT], wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < COUNT; i++)
            mine[i] = round * i + rank;
        MPI_Allreduce(mine, sums, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < COUNT; i++)
            wrong += sums[i] != round * i * size + size * (size - 1) / 2;
    }
    if (wrong)
        fprintf(stderr, "rank %d has %d wrong sums\n", rank, wrong);
    MPI_Finalize();
    return wrong != 0;
}
