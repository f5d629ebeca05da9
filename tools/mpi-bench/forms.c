/* Times the forms of call that bench.c leaves out, through the front and on the MPI itself, in turns within one
 * process. Run it with `tutti run --mpi`. It prints a Markdown table of the MPI's time divided by Tutti's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 64, TURNS = 9, LARGEST = 4 << 20 };

static void *library;
static int ranks, on_host, bytes, root;
static char *in, *out;
static MPI_Comm comm;
static MPI_Datatype columns, slabs[MAX_RANKS], rows[MAX_RANKS], padded;
static MPI_Op user_sum;
static MPI_Request persistent[2];
static int counts[MAX_RANKS], displs[MAX_RANKS], ones[MAX_RANKS], zeros[MAX_RANKS];

/* The MPI's own function is looked up once for each use. */
#define CALL(name, ...)                                        \
    do {                                                       \
        static __typeof__(&MPI_##name) host;                   \
        if (!host) host = dlsym(library, "PMPI_" #name);       \
        (on_host ? host : MPI_##name)(__VA_ARGS__);            \
    } while (0)
#define WAIT(name, ...)                        \
    MPI_Request request;                       \
    CALL(name, __VA_ARGS__, comm, &request);   \
    MPI_Wait(&request, MPI_STATUS_IGNORE)

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    int stride = *type == MPI_DOUBLE ? 1 : 2;
    for (int i = 0; i < *count * stride; i += stride) ((double *)right)[i] += ((double *)left)[i];
}

static int block(void) { return (bytes / 8 + ranks - 1) / ranks; }
static void gather(void) { CALL(Gather, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE, root, comm); }
static void scatter(void) { CALL(Scatter, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE, root, comm); }
static void gatherv(void) { CALL(Gatherv, in, block(), MPI_DOUBLE, out, counts, displs, MPI_DOUBLE, root, comm); }
static void scatterv(void) { CALL(Scatterv, in, counts, displs, MPI_DOUBLE, out, block(), MPI_DOUBLE, root, comm); }
static void allgatherv(void) { CALL(Allgatherv, in, block(), MPI_DOUBLE, out, counts, displs, MPI_DOUBLE, comm); }
static void alltoallv(void) { CALL(Alltoallv, in, counts, displs, MPI_DOUBLE, out, counts, displs, MPI_DOUBLE, comm); }
static void alltoallw(void) { CALL(Alltoallw, in, ones, zeros, slabs, out, ones, zeros, rows, comm); }
static void reduce_scatter(void) { CALL(Reduce_scatter, MPI_IN_PLACE, out, counts, MPI_DOUBLE, MPI_SUM, comm); }
static void scan(void) { CALL(Scan, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, comm); }
static void exscan(void) { CALL(Exscan, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, comm); }
static void strided(void) { CALL(Bcast, out, 1, columns, root, comm); }
static void maxloc(void) { CALL(Allreduce, in, out, (bytes + 15) / 16, MPI_DOUBLE_INT, MPI_MAXLOC, comm); }
static void logical(void) { CALL(Allreduce, in, out, bytes / 4, MPI_LOGICAL, MPI_LOR, comm); }
static void user(void) { CALL(Allreduce, in, out, bytes / 8, MPI_DOUBLE, user_sum, comm); }
static void user_padded(void) { CALL(Allreduce, in, out, (bytes + 15) / 16, padded, user_sum, comm); }
static void iallreduce(void) { WAIT(Iallreduce, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM); }
static void ibcast(void) { WAIT(Ibcast, out, bytes / 8, MPI_DOUBLE, root); }
static void ireduce(void) { WAIT(Ireduce, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, root); }
static void iallgather(void) { WAIT(Iallgather, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE); }
static void ialltoall(void) { WAIT(Ialltoall, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE); }
static void igather(void) { WAIT(Igather, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE, root); }
static void iscatter(void) { WAIT(Iscatter, in, block(), MPI_DOUBLE, out, block(), MPI_DOUBLE, root); }
static void forwarded(void) { CALL(Bcast, out, 1, MPI_INT, 0, MPI_COMM_SELF); }

static void allreduce_init(void) {
    MPI_Request *request = &persistent[on_host];
    if (*request == MPI_REQUEST_NULL) CALL(Allreduce_init, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, comm, MPI_INFO_NULL, request);
    CALL(Start, request);
    MPI_Wait(request, MPI_STATUS_IGNORE);
}

static void short_lived(void) {
    MPI_Comm copy;
    MPI_Comm_dup(comm, &copy);
    for (int i = 0; i < 40; i++) CALL(Allreduce, in, out, bytes / 8, MPI_DOUBLE, MPI_SUM, copy);
    MPI_Comm_free(&copy);
}

/* Seconds for each call on the slowest rank. The input is written before each, as a program's is. */
static double batch(void (*call)(void), int calls) {
    MPI_Barrier(comm);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) {
        for (int at = 0; at < bytes; at += 64) in[at] = 0;
        root = i % ranks;
        call();
    }
    double time = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, comm);
    return time;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

/* The median time of each side, the MPI's second. */
static void compare(void (*call)(void), double *medians) {
    double times[2][TURNS];
    persistent[0] = persistent[1] = MPI_REQUEST_NULL;
    on_host = 0, batch(call, ranks), on_host = 1, batch(call, ranks);
    int calls = ranks * (1 + (int)(1e-3 / batch(call, 2 * ranks) / ranks));
    for (int turn = 0; turn < 2 * TURNS; turn++) on_host = turn % 2, times[on_host][turn / 2] = batch(call, calls);
    for (int side = 0; side < 2; side++) {
        qsort(times[side], TURNS, sizeof(double), ascending);
        medians[side] = times[side][TURNS / 2];
        if (persistent[side] != MPI_REQUEST_NULL) MPI_Request_free(&persistent[side]);
    }
}

static void make_types(void) {
    int width = 1;
    while (4 * width * width * ranks * ranks <= bytes / 8) width *= 2;
    int height = (block() + width * ranks - 1) / (width * ranks), sizes[] = {height * ranks, width * ranks};
    MPI_Type_vector(bytes / 8, 1, 2, MPI_DOUBLE, &columns), MPI_Type_commit(&columns);
    for (int peer = 0; peer < ranks; peer++) {
        counts[peer] = block(), displs[peer] = peer * block(), ones[peer] = 1;
        MPI_Type_create_subarray(2, sizes, (int[]){sizes[0], width}, (int[]){0, peer * width}, MPI_ORDER_C, MPI_DOUBLE, &slabs[peer]);
        MPI_Type_create_subarray(2, sizes, (int[]){height, sizes[1]}, (int[]){peer * height, 0}, MPI_ORDER_C, MPI_DOUBLE, &rows[peer]);
        MPI_Type_commit(&slabs[peer]), MPI_Type_commit(&rows[peer]);
    }
}

int main(int argc, char **argv) {
    const struct { const char *name; void (*call)(void); } forms[] = {
        {"gather", gather}, {"scatter", scatter}, {"gatherv", gatherv}, {"scatterv", scatterv},
        {"allgatherv", allgatherv}, {"alltoallv", alltoallv}, {"alltoallw of subarrays", alltoallw},
        {"reduce_scatter in place", reduce_scatter}, {"scan", scan}, {"exscan", exscan},
        {"bcast of every other double", strided}, {"allreduce with MAXLOC", maxloc}, {"allreduce of logicals", logical},
        {"allreduce with a user operation", user}, {"the same on a type with gaps", user_padded},
        {"iallreduce", iallreduce}, {"ibcast", ibcast}, {"ireduce", ireduce}, {"iallgather", iallgather},
        {"ialltoall", ialltoall}, {"igather", igather}, {"iscatter", iscatter}, {"persistent allreduce", allreduce_init},
        {"40 allreduces on a new communicator", short_lived}};
    const int sizes[] = {8, 64, 1 << 10, 16 << 10, 256 << 10, LARGEST};
    int rank;
    double times[2];
    Dl_info info;
    MPI_Init(&argc, &argv);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &info);
    library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    comm = MPI_COMM_WORLD;
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &ranks);
    if (ranks > MAX_RANKS) return fprintf(stderr, "at most %d ranks\n", MAX_RANKS), 2;
    in = memset(malloc(2 * LARGEST), 0, 2 * LARGEST), out = memset(malloc(2 * LARGEST), 0, 2 * LARGEST);
    MPI_Op_create(add, 1, &user_sum);
    MPI_Type_create_resized(MPI_DOUBLE, 0, 16, &padded), MPI_Type_commit(&padded);
    if (rank == 0) printf("| Call | 8 B | 64 B | 1 KiB | 16 KiB | 256 KiB | 4 MiB |\n|---|--:|--:|--:|--:|--:|--:|\n");
    for (size_t form = 0; form < sizeof forms / sizeof *forms; form++) {
        if (argc > 1 && !strstr(forms[form].name, argv[1])) continue;
        if (rank == 0) printf("| %s |", forms[form].name);
        for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++) {
            bytes = sizes[size];
            make_types();
            compare(forms[form].call, times);
            if (rank == 0) printf(" %.2f |", times[1] / times[0]);
            MPI_Type_free(&columns);
            for (int peer = 0; peer < ranks; peer++) MPI_Type_free(&slabs[peer]), MPI_Type_free(&rows[peer]);
        }
        if (rank == 0) printf("\n"), fflush(stdout);
    }
    bytes = 0;
    compare(forwarded, times);
    if (rank == 0) printf("\nA call that is left to the MPI takes %.1f ns longer.\n", (times[0] - times[1]) * 1e9);
    MPI_Type_free(&padded);
    MPI_Finalize();
}
