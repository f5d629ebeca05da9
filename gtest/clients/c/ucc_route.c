/* MPI programs in which Open MPI's ranks would disagree about calling UCC: ucc_route SCENARIO. */
#define _GNU_SOURCE
#include <mpi.h>
#include <string.h>
#include <sys/resource.h>

#include "on_tutti.h"

enum { RANKS = 3, INTS = 6 };
static int rank;

static void check_block(const int *block, int owner) {
    for (int i = 0; i < INTS; i++) CHECK_EQ(block[i], owner * INTS + i);
}

/* Each rank in turn describes a block as one derived element, and the others as plain ints. */
static void mixed_datatypes(void) {
    MPI_Datatype whole;
    MPI_Type_contiguous(INTS, MPI_INT, &whole);
    MPI_Type_commit(&whole);
    for (int odd_rank = 0; odd_rank < RANKS; odd_rank++) {
        MPI_Datatype type = rank == odd_rank ? whole : MPI_INT;
        int count = rank == odd_rank ? 1 : INTS, counts[RANKS], starts[RANKS];
        int table[RANKS][INTS], got[RANKS][INTS], *own = table[rank];
        for (int r = 0; r < RANKS; r++) {
            counts[r] = count;
            starts[r] = r * count;
            for (int i = 0; i < INTS; i++) table[r][i] = r * INTS + i;
        }
        for (int call = 0; call < 9; call++) {
            MPI_Comm world = MPI_COMM_WORLD;
            memset(got, 0xff, sizeof got);
            switch (call) {
            case 0: MPI_Allgather(own, count, type, got, count, type, world); break;
            case 1: MPI_Allgatherv(own, count, type, got, counts, starts, type, world); break;
            case 2: MPI_Gather(own, count, type, got, count, type, 0, world); break;
            case 3: MPI_Gatherv(own, count, type, got, counts, starts, type, 0, world); break;
            case 4: MPI_Scatter(table, count, type, got, count, type, 0, world); break;
            case 5: MPI_Scatterv(table, counts, starts, type, got, count, type, 0, world); break;
            case 6: MPI_Alltoall(table, count, type, got, count, type, world); break;
            case 7: MPI_Alltoallv(table, counts, starts, type, got, counts, starts, type, world); break;
            case 8: MPI_Bcast(rank == 0 ? own : got[0], count, type, 0, world); break;
            }
            if (call < 2 || (call < 4 && rank == 0))
                for (int r = 0; r < RANKS; r++) check_block(got[r], r);
            if (call >= 4 && call < 8) check_block(got[call < 6 ? 0 : RANKS - 1], rank);
            if (call == 8 && rank > 0) check_block(got[0], 0);
        }
    }
    MPI_Type_free(&whole);
}

/* Only the root passes arguments that UCC refuses and Open MPI tolerates. */
static void sloppy_root(void) {
    int table[RANKS] = {7, 8, 9}, got[RANKS];
    MPI_Scatter(table, 1, MPI_INT, got, rank == 1 ? RANKS : 1, MPI_INT, 1, MPI_COMM_WORLD);
    CHECK_EQ(got[0], 7 + rank);
    MPI_Scatter(table, 1, MPI_INT, table, 1, MPI_INT, 1, MPI_COMM_WORLD);
    CHECK_EQ(table[0], 7 + rank);
}

/* A rank that receives nothing need not work in place when the others do. */
static void partly_in_place(void) {
    int data[RANKS - 1] = {rank, 10 * rank}, counts[RANKS] = {0, 1, 1};
    MPI_Reduce_scatter(rank ? MPI_IN_PLACE : data, rank ? data : NULL, counts, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank) CHECK_EQ(data[0], rank == 1 ? 3 : 30);
}

/* The buffers coincide as UCC's in-place form on rank 0 alone. It must never return. */
static void aliased_reduction(void) {
    int data[RANKS] = {0};
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    MPI_Reduce_scatter_block(data, data, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    FAIL("the call returned");
}

static void count_ranks(MPI_Comm comm) {
    int count = 1, size;
    MPI_Request request;
    MPI_Comm_size(comm, &size);
    MPI_Iallreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK_EQ(count, size);
}

/* Rank 1 and its child are ranks 1 and 0 of their jobs, which looks like a map of the parent's job. */
static void merge(char **argv) {
    MPI_Comm link, both;
    MPI_Comm_get_parent(&link);
    int is_child = link != MPI_COMM_NULL;
    if (!is_child && rank == 1)
        MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &link, MPI_ERRCODES_IGNORE);
    if (link != MPI_COMM_NULL) {
        MPI_Intercomm_merge(link, is_child, &both);
        count_ranks(both);
        MPI_Comm_free(&both);
    }
    MPI_Comm_dup(MPI_COMM_WORLD, &both);
    count_ranks(both);
    MPI_Comm_free(&both);
    if (link != MPI_COMM_NULL) MPI_Comm_disconnect(&link);
}

static int session(void) {
    MPI_Session session;
    MPI_Group all;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Comm_create_from_group(all, "ucc_route", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    count_ranks(comm);
    MPI_Comm_free(&comm);
    MPI_Group_free(&all);
    return MPI_Session_finalize(&session);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    check_runs_on_tutti();
    if (strcmp(argv[1], "session") == 0) return session();
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (strcmp(argv[1], "mixed_datatypes") == 0) mixed_datatypes();
    else if (strcmp(argv[1], "sloppy_root") == 0) sloppy_root();
    else if (strcmp(argv[1], "partly_in_place") == 0) partly_in_place();
    else if (strcmp(argv[1], "aliased_reduction") == 0) aliased_reduction();
    else if (strcmp(argv[1], "merge") == 0) merge(argv);
    else FAIL("there is no scenario %s", argv[1]);
    return MPI_Finalize();
}
