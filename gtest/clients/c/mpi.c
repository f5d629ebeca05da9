/* An ordinary MPI program: mpi SCENARIO. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>

#include "model.h"
#include "on_tutti.h"

/* Calls MPI_Name, or MPI_Iname if there is a request to fill in. */
#define CALL(Name, name, ...) \
    CHECK_EQ(request ? MPI_I##name(__VA_ARGS__, request) : MPI_##Name(__VA_ARGS__), MPI_SUCCESS); break

static void call(struct model *m, MPI_Comm comm, MPI_Request *request) {
    struct side *s = &m->src, *d = &m->dst;
    void *src = m->in_place ? MPI_IN_PLACE : s->data, *dst = d->data;
    void *own = m->in_place ? MPI_IN_PLACE : dst;
    int count = m->count, root = m->root;
    MPI_Datatype type = MPI_INT;
    switch (m->kind) {
    case ALLGATHER: CALL(Allgather, allgather, src, count, type, dst, count, type, comm);
    case ALLGATHERV: CALL(Allgatherv, allgatherv, src, s->total, type, dst, d->counts, d->displacements, type, comm);
    case ALLREDUCE: CALL(Allreduce, allreduce, src, dst, count, type, MPI_SUM, comm);
    case ALLTOALL: CALL(Alltoall, alltoall, src, count, type, dst, count, type, comm);
    case ALLTOALLV:
        CALL(Alltoallv, alltoallv, src, s->counts, s->displacements, type, dst, d->counts, d->displacements, type, comm);
    case BARRIER: CALL(Barrier, barrier, comm);
    case BCAST: CALL(Bcast, bcast, s->data, count, type, root, comm);
    case GATHER: CALL(Gather, gather, src, count, type, dst, count, type, root, comm);
    case GATHERV: CALL(Gatherv, gatherv, src, s->total, type, dst, d->counts, d->displacements, type, root, comm);
    case REDUCE: CALL(Reduce, reduce, src, dst, count, type, MPI_SUM, root, comm);
    case REDUCE_SCATTER: CALL(Reduce_scatter_block, reduce_scatter_block, src, dst, count, type, MPI_SUM, comm);
    case REDUCE_SCATTERV: CALL(Reduce_scatter, reduce_scatter, src, dst, s->counts, type, MPI_SUM, comm);
    case SCATTER: CALL(Scatter, scatter, s->data, count, type, own, count, type, root, comm);
    case SCATTERV: CALL(Scatterv, scatterv, s->data, s->counts, s->displacements, type, own, d->total, type, root, comm);
    default: break; /* MPI has no fanin or fanout. */
    }
}

/* Runs all 14, one after another or all at once. */
static void run_all(MPI_Comm comm, int count, bool in_place, bool is_blocking) {
    struct model models[KINDS];
    MPI_Request requests[KINDS];
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    for (int kind = 0; kind < KINDS; kind++) {
        /* Open MPI keeps the in-place form of these two to itself. */
        bool is_forwarded = kind != REDUCE_SCATTER && kind != REDUCE_SCATTERV;
        models[kind] = (struct model){kind, rank, size, .root = (kind + count) % size, .count = count,
                                      .in_place = in_place && is_forwarded};
        model_allocate(&models[kind]);
        model_fill(&models[kind], count);
        requests[kind] = MPI_REQUEST_NULL;
        call(&models[kind], comm, is_blocking ? NULL : &requests[kind]);
    }
    CHECK_EQ(MPI_Waitall(KINDS, requests, MPI_STATUSES_IGNORE), MPI_SUCCESS);
    for (int kind = 0; kind < KINDS; kind++) {
        model_check(&models[kind], count);
        model_free(&models[kind]);
    }
}

static int rank, ranks;

static void collectives(void) {
    int counts[] = {0, 1, 301, 70001};
    for (int i = 0; i < LENGTH(counts); i++)
        for (int form = 0; form < 4; form++) run_all(MPI_COMM_WORLD, counts[i], form & 1, form & 2);
}

/* Communicators come and go, and their ids are reused, while a call on another is in flight. */
static void communicators(void) {
    for (int turn = 0; turn < 40; turn++) {
        MPI_Comm part, copy;
        MPI_Request request;
        int sum;
        MPI_Comm_split(MPI_COMM_WORLD, (rank + turn) % 4 / 2, turn % 3 ? rank : -rank, &part);
        MPI_Comm_dup(part, &copy);
        MPI_Iallreduce(&turn, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
        MPI_Comm_free(&part);
        run_all(copy, turn + 1, turn & 1, turn & 2);
        if (turn % 10) MPI_Comm_free(&copy); /* The rest are left to MPI_Finalize. */
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK_EQ(sum, turn * ranks);
    }
}

static void *use_own_communicator(void *comm) {
    for (int turn = 0; turn < 8; turn++) run_all(*(MPI_Comm *)comm, 1 + 2000 * turn, turn & 1, turn & 2);
    return NULL;
}

static void threads(void) {
    pthread_t threads[3];
    MPI_Comm comms[LENGTH(threads)];
    for (int i = 0; i < LENGTH(threads); i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < LENGTH(threads); i++) CHECK(!pthread_create(&threads[i], NULL, use_own_communicator, &comms[i]));
    for (int i = 0; i < LENGTH(threads); i++) CHECK(!pthread_join(threads[i], NULL) && !MPI_Comm_free(&comms[i]));
}

/* A call that Open MPI must run itself. */
static void fallback(void) {
    int pair[2] = {-rank, rank};
    MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2INT, MPI_MINLOC, MPI_COMM_WORLD);
    CHECK_EQ(pair[1], ranks - 1);
    run_all(MPI_COMM_WORLD, 1, false, true);
}

/* It must never return. */
static void mismatch(void) {
    int data[2] = {0};
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    MPI_Allreduce(MPI_IN_PLACE, data, 1 + rank, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    FAIL("the call returned");
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    check_runs_on_tutti();
    int level = strcmp(argv[1], "threads") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    CHECK(provided >= level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (strcmp(argv[1], "collectives") == 0) collectives();
    else if (strcmp(argv[1], "communicators") == 0) communicators();
    else if (strcmp(argv[1], "threads") == 0) threads();
    else if (strcmp(argv[1], "fallback") == 0) fallback();
    else if (strcmp(argv[1], "mismatch") == 0) mismatch();
    else FAIL("there is no scenario %s", argv[1]);
    return MPI_Finalize();
}
