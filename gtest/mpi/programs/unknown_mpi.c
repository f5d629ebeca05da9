/* A test double of an MPI with an ABI of its own and one rank, and with -DPROGRAM a program for it. */
#include <stdio.h>

int MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
int MPI_Allreduce(const int *in, int *out, int count, long type, long op, long comm);

#ifdef PROGRAM
int main(void) {
    int in = 5, out = 0;
    MPI_Init(NULL, NULL);
    for (int i = 0; i < 3; i++) MPI_Allreduce(&in, &out, 1, 11, 22, 33);
    printf("got %d\n", out);
    return MPI_Finalize();
}
#else
int MPI_Init(int *argc, char ***argv) { return argc || argv; }
int MPI_Finalize(void) { return 0; }
int MPI_Allreduce(const int *in, int *out, int count, long type, long op, long comm) {
    *out += *in + count + type + op + comm;
    return 0;
}
#ifdef PROFILING
int PMPI_Comm_rank(void) { return 1; }
#endif
#endif
