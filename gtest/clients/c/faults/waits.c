/* Ranks that are late: being waited for, timing out, and stall reports. */
#include "trial.h"

static void poll_for(double seconds) {
    for (double until = now() + seconds; now() < until; usleep(2000)) OK(ucc_context_progress(context));
}

/* Every kind of call waits long enough for the ranks to compare their arguments. */
SCENARIO(stopped_and_slow_ranks_are_waited_for) {
    struct trial trials[KINDS] = {0};
    start(UCC_THREAD_SINGLE);
    meet();
    if (rank == 0) kill(seats[2].pid, SIGSTOP);
    if (rank == 2) usleep(2700000);
    for (int kind = 0; kind < KINDS; kind++) prepare(&trials[kind], world, kind, 9, 2), post(&trials[kind], world);
    if (rank == 0) poll_for(2.2), kill(seats[2].pid, SIGCONT);
    for (int kind = 0; kind < KINDS; kind++) OK(conclude(&trials[kind]));
    stop();
}

/* Rank 0 gives up, and only then does rank 2 turn up. Rank 1 has no timeout of its own. */
SCENARIO(a_late_peer_writes_nothing) {
    start(UCC_THREAD_SINGLE);
    check_world();
    for (int turn = 0; turn < 4; turn++) {
        struct trial trial = {0};
        struct side *dst = &trial.model.dst;
        prepare(&trial, world, turn & 1 ? ALLGATHER : ALLREDUCE, turn & 2 ? LARGE : 3, 0);
        if (rank == 0) limit(&trial, 0.1);
        if (rank < 2) {
            post(&trial, world);
            CHECK_EQ(doze(trial.request), UCC_ERR_TIMED_OUT);
            memset(dst->data, 0, dst->total * sizeof(int));
        }
        meet();
        if (rank == 2) {
            post(&trial, world);
            /* What the others had sent may be all that it needs. */
            ucc_status_t status = conclude(&trial);
            CHECK(status == UCC_ERR_TIMED_OUT || status == UCC_OK);
        }
        check_world();
        if (rank == 2) continue;
        for (int i = 0; i < dst->total; i++) CHECK_EQ(dst->data[i], 0);
        CHECK_EQ(conclude(&trial), UCC_ERR_TIMED_OUT);
    }
    stop();
}

SCENARIO(leaving_after_a_timeout_times_the_others_out) {
    struct trial trial = {0};
    start(UCC_THREAD_SINGLE);
    if (rank == 0) {
        prepare(&trial, world, ALLREDUCE, LARGE, 0), limit(&trial, 0.05), post(&trial, world);
        CHECK_EQ(conclude(&trial), UCC_ERR_TIMED_OUT);
        stop();
    }
    meet();
    if (rank == 0) return;
    CHECK_EQ(attempt(world, ALLREDUCE, LARGE, 0), UCC_ERR_TIMED_OUT);
    CHECK_EQ(attempt(world, BARRIER, 0, 0), UCC_ERR_TIMED_OUT);
    stop();
}

static bool has_anyone_reported(void) {
    if (has_logged("stall: barrier")) seats[0].notes[0] = 1;
    return seats[0].notes[0];
}

static bool is_stopped(int other) {
    char path[32], state;
    snprintf(path, sizeof path, "/proc/%d/stat", seats[other].pid);
    FILE *stat = fopen(path, "r");
    CHECK(stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && fclose(stat) == 0);
    return state == 'T';
}

/* Rank 1 is busy elsewhere and rank 3 is stopped, until well after the first report. */
SCENARIO(a_stall) {
    struct trial trial = {0};
    setenv("UCC_STALL_TIMEOUT", "1", 1);
    start(UCC_THREAD_SINGLE);
    OK(attempt(world, ALLREDUCE, 1, 0));
    capture_log();
    if (rank % 2 == 0) prepare(&trial, world, BARRIER, 0, 0), post(&trial, world);
    meet();
    if (rank == 3) raise(SIGSTOP);
    if (rank % 2 == 0) {
        /* A wait counts from its first poll, so every rank is in its place by then. */
        while (!is_stopped(3) && !has_anyone_reported()) usleep(1000);
        while (!has_anyone_reported()) poll_for(0.05);
        poll_for(2.5);
        if (rank == 0) kill(seats[3].pid, SIGCONT), seats[0].notes[1] = 1;
        OK(conclude(&trial));
    } else {
        while (!seats[0].notes[1]) usleep(10000);
        OK(attempt(world, BARRIER, 0, 0));
    }
    stop();
    fputs(captured_log(), stdout);
}
