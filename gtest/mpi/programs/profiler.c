/* A test double of a profiler such as mpiP. */
#include <mpi.h>
#include <stdio.h>

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    printf("the profiler saw an allreduce\n");
    return PMPI_Allreduce(in, out, count, type, op, comm);
}
