/* Triggered posts. */
#include <stdatomic.h>

#include "gpu.h"

enum { COUNT = 70000, BYTES = COUNT * sizeof(int) };

static CUstream stream;
static ucc_ee_h engine;

static void start_with_stream(void) {
    start_on_gpu();
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(ucc_ee_create(world, &(ucc_ee_params_t){UCC_EE_CUDA_STREAM, stream, sizeof stream}, &engine));
}

static ucc_coll_req_h trigger(ucc_coll_args_t args) {
    ucc_ev_t cause = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE}, *posted;
    OK(ucc_collective_init(&args, &cause.req, world));
    OK(ucc_collective_triggered_post(engine, &cause));
    OK(ucc_ee_get_event(engine, &posted));
    CHECK(posted->ev_type == UCC_EVENT_COLLECTIVE_POST && posted->req == cause.req);
    OK(ucc_ee_ack_event(engine, posted));
    return cause.req;
}

static void copy_on_stream(int *to, const int *from) { CU(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, BYTES, stream)); }

static void finish(ucc_coll_req_h request) {
    OK(await(request));
    OK(ucc_collective_finalize(request));
}

/* The stream produces the input and consumes the output, with no help from the host between them. */
SCENARIO(calls_take_their_place_in_a_stream) {
    start_with_stream();
    int *fresh = device_ints(COUNT), *src = device_ints(COUNT), *dst = device_ints(COUNT), *seen = device_ints(COUNT);
    int *again = device_ints(COUNT);
    atomic_uint *latch;
    CU(cuMemHostAlloc((void **)&latch, sizeof *latch, CU_MEMHOSTALLOC_DEVICEMAP));
    *latch = 0;
    for (unsigned round = 1; round <= 3; round++) {
        fill_share(fresh, COUNT, round);
        /* The first post sets things up, which waits for the stream. */
        if (round > 1) CU(cuStreamWaitValue32(stream, (CUdeviceptr)latch, round, CU_STREAM_WAIT_VALUE_GEQ));
        copy_on_stream(src, fresh);
        ucc_coll_req_h first = trigger(allreduce_of(src, dst, COUNT));
        copy_on_stream(seen, dst);
        ucc_coll_req_h barrier = trigger(arguments(BARRIER)), empty = trigger(allreduce_of(NULL, NULL, 0));
        ucc_coll_req_h second = trigger(allreduce_of(seen, again, COUNT));
        for (int poll = 0; poll < 300 && round > 1; poll++) {
            OK(ucc_context_progress(context));
            CHECK(ucc_collective_test(first) > 0 && ucc_collective_test(barrier) > 0);
        }
        *latch = round;
        capture_log();
        finish(first), finish(barrier), finish(empty), finish(second);
        const char *log = captured_log();
        CHECK(!strstr(log, "passes on") && (runner_is("") || strstr(log, " ran ")));
        CU(cuStreamSynchronize(stream));
        check_sum(seen, COUNT, round);
        check_filled(again, COUNT, ranks * round * ((1 << ranks) - 1), ranks * ranks);
    }
    stop();
}

SCENARIO(only_some_ranks_trigger) {
    start_with_stream();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    for (int round = 0; round < 2 * ranks; round++) {
        fill_share(src, COUNT, round);
        ucc_coll_args_t args = allreduce_of(src, dst, COUNT);
        finish(round % ranks == rank ? post(args, world) : trigger(args));
        check_sum(dst, COUNT, round);
    }
    stop();
}

SCENARIO(a_failed_call_lets_its_stream_go_on) {
    start_with_stream();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    ucc_coll_args_t args = allreduce_of(src, dst, COUNT);
    args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_FLAG_TIMEOUT, args.timeout = 0.05;
    if (rank == 0) {
        CHECK_EQ(await(trigger(args)), UCC_ERR_TIMED_OUT);
        CU(cuStreamSynchronize(stream));
    }
    meet();
}

SCENARIO(nccl_needs_no_progress_once_it_is_on_the_stream) {
    start_with_stream();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    fill_share(src, COUNT, 5);
    ucc_coll_req_h request = trigger(allreduce_of(src, dst, COUNT));
    CU(cuStreamSynchronize(stream));
    check_sum(dst, COUNT, 5);
    finish(request);
    stop();
}

SCENARIO(nccl_is_captured_into_a_graph) {
    start_with_stream();
    warm_up();
    int *src = device_ints(COUNT), *dst = device_ints(COUNT);
    CUgraph graph;
    CUgraphExec ready;
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    ucc_coll_req_h request = trigger(allreduce_of(src, dst, COUNT));
    OK(ucc_collective_test(request));
    OK(ucc_collective_finalize(request));
    CU(cuStreamEndCapture(stream, &graph));
    CU(cuGraphInstantiateWithFlags(&ready, graph, 0));
    for (int round = 1; round <= 2; round++) {
        fill_share(src, COUNT, round);
        CU(cuGraphLaunch(ready, stream));
        CU(cuStreamSynchronize(stream));
        check_sum(dst, COUNT, round);
    }
    warm_up();
    stop();
}

SCENARIO(cuda_refuses_to_be_captured) {
    start_with_stream();
    ucc_coll_args_t args = allreduce_of(device_ints(1), device_ints(1), 1);
    ucc_ev_t cause = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE};
    OK(ucc_collective_init(&args, &cause.req, world));
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    REFUSED(ucc_collective_triggered_post(engine, &cause), UCC_ERR_NOT_SUPPORTED, "capture");
    meet();
}

/* What is on a stream cannot be taken back, so this mix is an error on every rank, and no hang. */
SCENARIO(nccl_on_a_stream_fails_beside_host_memory) {
    start_with_stream();
    warm_up();
    int host[2];
    ucc_coll_req_h request = rank == 1 ? post(allreduce_of(host, host + 1, 1), world)
                                       : trigger(allreduce_of(device_ints(1), device_ints(1), 1));
    CHECK(await(request) < 0);
    CU(cuStreamSynchronize(stream));
    meet();
}
