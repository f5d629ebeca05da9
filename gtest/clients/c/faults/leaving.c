/* Ranks that leave in every way, with and without having done their part, and networks that fail for a while. */
#include "trial.h"

#include <fcntl.h>

static void choose_linear(void) {
    setenv("UCC_TL_SHM_TUNE", "gather,bcast:@linear", 1), setenv("UCC_TL_TCP_TUNE", "gather,bcast:@linear", 1);
    setenv("UCC_TL_UCP_TUNE", "gather,bcast:@linear", 1);
}

/* No neighbour holds the journals of the two that go, so nobody knows how far they got. */
SCENARIO(a_lone_rank_that_finished_may_vanish) {
    choose_linear();
    live_on_node(rank);
    start(UCC_THREAD_SINGLE);
    OK(attempt(world, ALLTOALL, 3, 0));
    meet();
    if (rank == 1) usleep(2000000);
    OK(attempt(world, GATHER, 3, 0));
    if (rank == 2) _exit(0);
    if (rank == 3) die();
    stop();
}

/* Calls of both kinds need the victim: one that waits for every rank, and one that waits for it alone. */
SCENARIO(a_lone_rank_that_did_not_finish_is_named) {
    struct trial trials[2] = {0};
    choose_linear();
    live_on_node(rank);
    start(UCC_THREAD_SINGLE);
    OK(attempt(world, ALLTOALL, 3, 0));
    capture_log();
    prepare(&trials[0], world, ALLREDUCE, 3, 0), prepare(&trials[1], world, BCAST, 3, 2);
    if (rank < 2) post(&trials[0], world), post(&trials[1], world);
    meet();
    if (rank == 2) die();
    /* The first call fails without the help of rank 3. */
    if (rank == 3) meet(), post(&trials[0], world), post(&trials[1], world);
    CHECK_EQ(conclude(&trials[0]), UCC_ERR_NO_MESSAGE);
    CHECK(rank == 3 || now() - seats[2].notes[0] < PROMPT_SECONDS);
    if (rank < 2) meet();
    CHECK_EQ(conclude(&trials[1]), UCC_ERR_NO_MESSAGE);
    check_holds(captured_log(), "rank 2 (host ");
    meet();
    stop();
}

/* Ranks 2 and 3 make so many calls of their own that their journals forget the gather. */
SCENARIO(a_call_that_its_leavers_have_forgotten_succeeds) {
    ucc_team_h pair = NULL;
    choose_linear();
    start(UCC_THREAD_SINGLE);
    if (rank >= 2) pair = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {2, 1}}, rank - 2));
    OK(attempt(world, ALLTOALL, 3, 0));
    if (rank == 1) {
        while (!seats[2].notes[0] || !seats[3].notes[0]) usleep(1000);
        usleep(1500000);
    }
    OK(attempt(world, GATHER, 3, 0));
    for (int call = 0; pair && call < 300; call++) OK(attempt(pair, BARRIER, 0, 0));
    if (pair) OK(ucc_team_destroy(pair));
    stop();
    seats[rank].notes[0] = 1;
}

/* The round of a persistent request has 16 bits. */
SCENARIO(a_root_may_leave_40000_rounds_ahead) {
    int value = 0;
    ucc_coll_req_h request;
    start(UCC_THREAD_SINGLE);
    ucc_coll_args_t args = bcast_of(&value, 1, 0);
    args.mask = UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_FLAG_PERSISTENT;
    OK(ucc_collective_init(&args, &request, world));
    for (int round = 0; round < 40000; round++) {
        if (rank == 0) value = round;
        /* Where the kernels buffer less, the root cannot get so far ahead. */
        for (int naps = 0; rank == 1 && round == 10 && !seats[0].notes[0] && naps < 500; naps++) usleep(10000);
        if (rank == 1 && round == 10) usleep(300000);
        OK(ucc_collective_post(request));
        OK(await(request));
        CHECK_EQ(value, round);
    }
    seats[rank].notes[0] = 1;
    OK(ucc_collective_finalize(request));
    stop();
}

/* Under tools/netns/hosts, as are the next. */
SCENARIO(a_root_may_take_its_network_with_it) {
    start(UCC_THREAD_SINGLE);
    if (rank == 0) CHECK_EQ(system("tc qdisc add dev eth0 root tbf rate 8mbit burst 32k latency 2s"), 0);
    OK(attempt(world, BCAST, LARGE, 0));
    stop();
    if (rank == 0) CHECK_EQ(system("ip link delete eth0"), 0);
}

/* The first call finds no route to rank 1, and the second loses its connections and then its link. */
SCENARIO(an_outage_during_a_call_is_sat_out) {
    setenv("UCC_STALL_TIMEOUT", "1", 1);
    start(UCC_THREAD_SINGLE);
    for (int turn = 0; turn < 2; turn++) {
        struct trial trial = {.round = turn};
        meet();
        if (rank == 1) CHECK_EQ(system("ss -HKt state established >/dev/null; ip link set eth0 down"), 0);
        meet();
        prepare(&trial, world, ALLREDUCE, LARGE, 0), post(&trial, world);
        for (double until = now() + 4 - 2 * turn; now() < until; usleep(2000)) OK(ucc_context_progress(context));
        if (rank == 1) CHECK_EQ(system("ip link set eth0 up"), 0);
        OK(conclude(&trial));
    }
    stop();
}

/* As a daemon does, before set-up and again after it. */
SCENARIO(closed_standard_streams_stay_out_of_use) {
    int log = fcntl(2, F_DUPFD, 100), misused = 0;
    for (int turn = 0; turn < 2; turn++) {
        for (int descriptor = 0; descriptor < 3; descriptor++) close(descriptor);
        if (turn == 0) start(UCC_THREAD_SINGLE);
        else check_every_size(world);
        for (int descriptor = 0; descriptor < 3; descriptor++) {
            char path[32], target[64] = "";
            snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
            misused += readlink(path, target, sizeof target - 1) > 0 && strcmp(target, "/dev/null");
        }
    }
    CHECK(dup2(log, 2) == 2);
    CHECK_EQ(misused, 0);
    stop();
}
