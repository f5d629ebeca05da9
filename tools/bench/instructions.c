/* Makes small calls on two ranks for callgrind to count: instructions CALLS
 *
 * One thread drives both ranks in a fixed order, so nothing spins. The early rank posts before its
 * peer has sent anything, and ends in progress. The late one finds its message there, and says that
 * it will only wait, as a blocking MPI call does. Each rank of each case gets a profile of its own. */
#include <valgrind/callgrind.h>

#include "ranks.h"

enum { EARLY, LATE, NEITHER };
/* More than the library keeps prepared calls for. */
enum { MANY_BUFFERS = 4096 };

static const struct trial {
    const char *name;
    ucc_coll_type_t type;
    int buffers;
} TRIALS[] = {
    {"allreduce", UCC_COLL_TYPE_ALLREDUCE, 1},
    {"barrier", UCC_COLL_TYPE_BARRIER, 1},
    {"bcast", UCC_COLL_TYPE_BCAST, 1},
    {"allreduce on other buffers", UCC_COLL_TYPE_ALLREDUCE, MANY_BUFFERS},
};

static ucc_context_h contexts[2];
static ucc_team_h teams[2];
static int counted;

#define AS(rank, call)                                 \
    do {                                               \
        if (rank == counted) CALLGRIND_TOGGLE_COLLECT; \
        OK(call);                                      \
        if (rank == counted) CALLGRIND_TOGGLE_COLLECT; \
    } while (0)

static void call_on_both(const struct trial *trial) {
    static float buffers[MANY_BUFFERS][2][4];
    static int calls;
    float(*data)[4] = buffers[++calls % trial->buffers];
    ucc_coll_req_h requests[2];
    for (int rank = EARLY; rank <= LATE; rank++) {
        ucc_coll_args_t args = small_call(trial->type, data[rank], data[rank] + 2);
        if (rank == LATE) args.mask = UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY;
        data[rank][0] = calls + rank;
        AS(rank, ucc_collective_init(&args, &requests[rank], teams[rank]));
        AS(rank, ucc_collective_post(requests[rank]));
    }
    while (ucc_collective_test(requests[EARLY]) > UCC_OK || ucc_collective_test(requests[LATE]) > UCC_OK)
        for (int rank = EARLY; rank <= LATE; rank++)
            if (ucc_collective_test(requests[rank]) > UCC_OK) AS(rank, ucc_context_progress(contexts[rank]));
    for (int rank = EARLY; rank <= LATE; rank++) {
        OK(ucc_collective_test(requests[rank]));
        AS(rank, ucc_collective_finalize(requests[rank]));
        REQUIRE(trial->type != UCC_COLL_TYPE_ALLREDUCE || data[rank][2] == 2 * calls + 1);
        REQUIRE(trial->type != UCC_COLL_TYPE_BCAST || data[rank][0] == calls);
    }
}

static void *set_up(void *argument) {
    size_t rank = (size_t)argument;
    contexts[rank] = make_context(make_lib(), rank);
    teams[rank] = make_team(contexts[rank], rank);
    return NULL;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    int calls = atoi(argv[1]);
    /* Contexts meet in a blocking call, so that alone takes a second thread. */
    pthread_t other;
    open_board(2);
    REQUIRE(pthread_create(&other, NULL, set_up, (void *)LATE) == 0);
    set_up((void *)EARLY);
    pthread_join(other, NULL);

    for (const struct trial *trial = TRIALS; trial < TRIALS + sizeof TRIALS / sizeof *TRIALS; trial++) {
        for (int rank = EARLY; rank <= LATE; rank++) {
            char title[64];
            counted = NEITHER;
            for (int call = 0; call < calls; call++) call_on_both(trial);
            counted = rank;
            for (int call = 0; call < calls; call++) call_on_both(trial);
            snprintf(title, sizeof title, "%s, %s", trial->name, rank == EARLY ? "early" : "late");
            CALLGRIND_DUMP_STATS_AT(title);
        }
    }
}
