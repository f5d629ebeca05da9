/* Calls on GPU memory that cannot succeed. */
#include <signal.h>

#include "gpu.h"

enum { COUNT = 200000 };

/* The survivors' buffers are their own again, and a team of them works. */
static void lose(int victim, int polls) {
    start_on_gpu();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    fill_share(src, COUNT, 1);
    meet();
    seats[victim].is_condemned = true;
    capture_log();
    if (rank == victim && polls == 0) raise(SIGKILL);
    ucc_coll_req_h request = post(allreduce_of(src, dst, COUNT), world);
    for (int poll = 0; poll < polls && rank == victim; poll++) OK(ucc_context_progress(context));
    if (rank == victim) raise(SIGKILL);
    ucc_status_t status = await(request);
    const char *log = captured_log();
    CHECK(status < 0 || polls > 0);
    if (status == UCC_OK) check_sum(dst, COUNT, 1);
    if (polls == 0 && !strstr(log, victim ? "rank 2 (host" : "rank 0 (host")) FAIL("nothing names the dead rank:\n%s", log);
    fill(dst, COUNT, -1, 0);
    meet();

    ucc_ep_map_t others = {UCC_EP_MAP_STRIDED, 2, .strided = {victim == 0, 1}};
    ucc_team_h team = make_team(mapped(others, rank - (victim == 0)));
    int *total = device_ints(COUNT);
    fill(src, COUNT, 4, 1);
    run(allreduce_of(src, total, COUNT), team);
    check_filled(total, COUNT, 8, 2);
    check_filled(dst, COUNT, -1, 0);
    meet();
}

SCENARIO(a_rank_dies_before_a_call) { lose(2, 0); }
SCENARIO(rank_0_dies_in_a_call) { lose(0, 200); }

SCENARIO(a_stopped_rank_is_waited_for) {
    start_on_gpu();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    fill_share(src, COUNT, 3);
    ucc_coll_req_h request = post(allreduce_of(src, dst, COUNT), world);
    /* It pauses at each step of the meeting, so its peers' kernels give up waiting and start again. */
    for (int poll = 0; poll < 12 && rank == 1; poll++) {
        usleep(20000);
        OK(ucc_context_progress(context));
    }
    OK(await(request));
    check_sum(dst, COUNT, 3);
    meet();
}

SCENARIO(a_latecomer_writes_nothing_after_a_timeout) {
    start_on_gpu();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    ucc_coll_args_t args = allreduce_of(src, dst, COUNT);
    args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_FLAG_TIMEOUT, args.timeout = 0.05;
    for (int turn = 0; turn < 2; turn++) {
        if ((rank != 0) == turn) {
            CHECK_EQ(await(post(args, world)), UCC_ERR_TIMED_OUT);
            fill(dst, COUNT, -1, 0);
        }
        meet();
    }
    check_filled(dst, COUNT, -1, 0);
    fill_share(src, COUNT, 2);
    run(allreduce_of(src, dst, COUNT), world);
    check_sum(dst, COUNT, 2);
    meet();
}

SCENARIO(mismatched_calls_show_both_sides) {
    start_on_gpu();
    warm_up();
    capture_log();
    ucc_status_t status = await(post(allreduce_of(device_ints(300), device_ints(300), rank == 1 ? 300 : 200), world));
    const char *log = captured_log();
    CHECK_EQ(status, UCC_ERR_INVALID_PARAM);
    if (!strstr(log, "mismatched") || !strstr(log, "1200 bytes") || !strstr(log, "800 bytes")) FAIL("%s", log);
    /* NCCL's communicator is lost if the news reaches a rank before the ballot's outcome does. */
    if (runner_is("tl/nccl")) setenv("EXPECTED_RUNNER", "", 1);
    warm_up();
    meet();
}

SCENARIO(mismatched_roots_and_types_fail) {
    start_on_gpu();
    warm_up();
    ucc_coll_args_t sum = allreduce_of(device_ints(8), device_ints(8), 8);
    if (rank == 1) sum.src.info.datatype = sum.dst.info.datatype = UCC_DT_FLOAT32;
    CHECK_EQ(await(post(sum, world)), UCC_ERR_INVALID_PARAM);
    ucc_coll_args_t reduce = allreduce_of(device_ints(8), device_ints(8), 8);
    reduce.coll_type = UCC_COLL_TYPE_REDUCE, reduce.root = rank;
    CHECK_EQ(await(post(reduce, world)), UCC_ERR_INVALID_PARAM);
    meet();
}

static void fail_nccl_at(const char *step) {
    if (rank == 1) setenv("NCCL_DOUBLE_FAIL", step, 1);
    start_on_gpu();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    capture_log();
    /* A peer of the failing rank may have had all that it needs. */
    ucc_status_t status = await(post(allreduce_of(src, dst, COUNT), world));
    const char *log = captured_log();
    CHECK(status < 0 || (rank != 1 && !strcmp(step, "async")));
    if (rank == 1 && !(strstr(log, "NCCL: ") && strstr(log, "was told to fail"))) FAIL("NCCL's error is lost:\n%s", log);
    /* The next TL takes over. */
    fill_share(src, COUNT, 7);
    run_on_gpu(allreduce_of(src, dst, COUNT), false);
    check_sum(dst, COUNT, 7);
    meet();
}

SCENARIO(double_nccl_fails_to_start) { fail_nccl_at("init"); }
SCENARIO(double_nccl_fails_to_launch) { fail_nccl_at("launch"); }
SCENARIO(double_nccl_fails_in_the_background) { fail_nccl_at("async"); }
