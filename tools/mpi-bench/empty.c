/* Starts and ends MPI. With an argument it also runs one barrier, which makes Tutti set itself up. */
#include <mpi.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc > 1) MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
