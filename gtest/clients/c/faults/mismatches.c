/* Ranks that disagree about a call. */
#include "trial.h"

struct call {
    enum kind kind;
    int count, root;
    const char *words;
    ucc_reduction_op_t op;
    bool is_float;
};

/* What the others call, and what the last rank calls. */
static const struct call CASES[][2] = {
    {{ALLREDUCE, 4, 0, "allreduce of 16 bytes"}, {ALLREDUCE, 5, 0, "allreduce of 20 bytes"}},
    {{ALLREDUCE, 4, 0, "allreduce of 16 bytes"}, {ALLREDUCE, LARGE, 0, "allreduce of 1200000 bytes"}},
    {{ALLREDUCE, LARGE, 0, "allreduce of 1200000 bytes"}, {ALLREDUCE, LARGE - 1, 0, "allreduce of 1199996 bytes"}},
    {{ALLREDUCE, 4, 0, "allreduce of 16 bytes"}, {ALLREDUCE, 0, 0, "allreduce of 0 bytes"}},
    {{ALLREDUCE, 4, 0, "sum of"}, {ALLREDUCE, 4, 0, "max of", UCC_OP_MAX}},
    {{ALLREDUCE, 4, 0, "of int32"}, {ALLREDUCE, 4, 0, "of float32", .is_float = true}},
    {{ALLGATHER, 4, 0, "called allgather"}, {ALLTOALL, 4, 0, "called alltoall"}},
    {{BARRIER, 0, 0, "called barrier"}, {BCAST, 4, 0, "called bcast"}},
    {{BCAST, 4, 0, "root 0"}, {BCAST, 4, 1, "root 1"}},
    {{BCAST, LARGE, 0, "bcast of 1200000 bytes"}, {BCAST, 4, 0, "bcast of 16 bytes"}},
};

/* After a mismatch, the next call may be the one that tells a rank. */
static void check_recovers(void) {
    attempt(world, ALLREDUCE, 7, 0);
    attempt(world, ALLREDUCE, 7, 0);
    OK(attempt(world, ALLGATHER, 8, 0));
}

SCENARIO(mismatches_show_both_calls) {
    start(UCC_THREAD_SINGLE);
    for (int i = 0; i < LENGTH(CASES); i++) {
        const struct call *call = &CASES[i][rank == ranks - 1];
        struct trial trial = {.round = i};
        prepare(&trial, world, call->kind, call->count, call->root);
        if (call->op) trial.args.op = call->op;
        if (call->is_float) trial.args.src.info.datatype = trial.args.dst.info.datatype = UCC_DT_FLOAT32;
        capture_log();
        post(&trial, world);
        ucc_status_t status = conclude(&trial);
        seats[rank].notes[0] = status;
        meet();
        const char *log = captured_log();
        if (status != UCC_OK) {
            check_holds(log, CASES[i][0].words), check_holds(log, CASES[i][1].words);
            CHECK_EQ(status, UCC_ERR_INVALID_PARAM);
        }
        if (!seats[0].notes[0] && !seats[ranks - 1].notes[0]) FAIL("nobody noticed case %d", i);
        check_recovers();
    }
    stop();
}

/* Each takes itself for the root, and so needs nothing from the other. */
SCENARIO(a_sender_that_finished_learns_of_a_mismatch) {
    start(UCC_THREAD_SINGLE);
    check_world();
    capture_log();
    if (attempt(world, BCAST, 4, rank) == UCC_OK) CHECK_EQ(attempt(world, ALLREDUCE, 4, 0), UCC_ERR_INVALID_PARAM);
    else attempt(world, ALLREDUCE, 4, 0);
    check_recovers();
    /* The watch prints both calls in its own time, and it ends with the context. */
    for (double since = now(); !seats[0].notes[0] && !seats[1].notes[0] && now() - since < 20; usleep(1000))
        seats[rank].notes[0] = has_logged("root 0") && has_logged("root 1");
    meet();
    stop();
    const char *log = captured_log();
    check_holds(log, "mismatched calls");
    if (!seats[0].notes[0] && !seats[1].notes[0]) FAIL("no rank showed both calls: %s", log);
}
