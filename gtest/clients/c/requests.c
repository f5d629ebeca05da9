/* The life of a request: callbacks, tags, active sets, timeouts and triggered post. */
#include <math.h>
#include <pthread.h>

#include "harness.h"

struct watcher {
    ucc_coll_req_h request;
    int calls;
    ucc_status_t status;
    bool finalizes;
};

static void notice(void *data, ucc_status_t status) {
    struct watcher *watcher = data;
    CHECK_EQ(ucc_collective_test(watcher->request), status);
    watcher->calls++, watcher->status = status;
    if (watcher->finalizes) OK(ucc_collective_finalize(watcher->request));
    OK(ucc_context_progress(context));
}

static ucc_coll_args_t watched(ucc_coll_args_t args, struct watcher *watcher) {
    args.mask |= UCC_COLL_ARGS_FIELD_CB, args.cb = (ucc_coll_callback_t){notice, watcher};
    return args;
}

static ucc_coll_args_t flagged(ucc_coll_args_t args, uint64_t flags) {
    args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = flags;
    return args;
}

static ucc_coll_args_t tagged(ucc_coll_args_t args, int tag) {
    args.mask |= UCC_COLL_ARGS_FIELD_TAG, args.tag = tag;
    return args;
}

static ucc_coll_args_t among(ucc_coll_args_t args, int start, int stride, int size) {
    args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET;
    args.active_set.start = start, args.active_set.stride = stride, args.active_set.size = size;
    return args;
}

static ucc_coll_req_h post(ucc_coll_args_t args) {
    ucc_coll_req_h request;
    OK(ucc_collective_init_and_post(&args, &request, world));
    return request;
}

static void finish(ucc_coll_req_h request) {
    OK(await(request));
    OK(ucc_collective_finalize(request));
}

SCENARIO(callbacks) {
    start(UCC_THREAD_MULTIPLE);
    int one = 1, sum = 0;

    /* An empty collective ends inside post, where its callback finalizes it. */
    struct watcher empty = {.finalizes = true};
    ucc_coll_args_t args = watched(allreduce_of(NULL, NULL, 0), &empty);
    OK(ucc_collective_init_and_post(&args, &empty.request, world));
    CHECK(empty.calls == 1 && empty.status == UCC_OK);

    /* Rank 0 posts before the others, so its request ends in progress. */
    struct watcher late = {.finalizes = true};
    args = watched(allreduce_of(&one, &sum, 1), &late);
    OK(ucc_collective_init(&args, &late.request, world));
    if (rank == 0) OK(ucc_collective_post(late.request));
    CHECK_EQ(late.calls, 0);
    meet();
    if (rank != 0) OK(ucc_collective_post(late.request));
    while (late.calls == 0) OK(ucc_context_progress(context));
    CHECK(late.status == UCC_OK && sum == ranks);

    struct watcher rounds = {.finalizes = false};
    args = watched(flagged(allreduce_of(&one, &sum, 1), UCC_COLL_ARGS_FLAG_PERSISTENT), &rounds);
    OK(ucc_collective_init(&args, &rounds.request, world));
    for (one = 1; one <= 5; one++) {
        OK(ucc_collective_post(rounds.request));
        OK(await(rounds.request));
        CHECK(rounds.calls == one && sum == one * ranks);
    }
    OK(ucc_collective_finalize(rounds.request));
    check_world();
    CHECK(empty.calls == 1 && late.calls == 1 && rounds.calls == 5);
    stop();
}

SCENARIO(tags_replace_the_order_of_init) {
    start(UCC_THREAD_SINGLE);
    int inputs[3] = {1, 10, 100}, sums[3], tags[2] = {0, 65535};
    ucc_coll_req_h requests[3];
    for (int step = 0; step < 3; step++) {
        int i = (step + rank) % 3;
        ucc_coll_args_t args = allreduce_of(&inputs[i], &sums[i], 1);
        requests[i] = post(i < 2 ? tagged(args, tags[i]) : args);
    }
    for (int i = 0; i < 3; i++) {
        finish(requests[i]);
        CHECK_EQ(sums[i], inputs[i] * ranks);
    }
    stop();
}

SCENARIO(active_sets) {
    start(UCC_THREAD_SINGLE);
    /* Send and receive as PyTorch does them, round a ring. Equal tags match in order. */
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, sent[3], received[3];
    ucc_coll_req_h requests[6];
    for (int i = 0; i < 3; i++) {
        sent[i] = 10 * rank + i;
        requests[i] = post(tagged(among(bcast_of(&sent[i], 1, rank), rank, next - rank, 2), 9));
    }
    for (int i = 0; i < 3; i++)
        requests[3 + i] = post(tagged(among(bcast_of(&received[i], 1, previous), previous, rank - previous, 2), 9));
    for (int i = 0; i < 6; i++) finish(requests[i]);
    for (int i = 0; i < 3; i++) CHECK_EQ(received[i], 10 * previous + i);

    /* Ranks 4, 2 and 0 with no tag. The others call nothing, and the team stays in step. */
    int word = rank;
    if (rank % 2 == 0) run(among(bcast_of(&word, 1, 2), 4, -2, 3), world);
    CHECK_EQ(word, rank % 2 == 0 ? 2 : rank);
    check_world();
    stop();
}

SCENARIO(timeouts) {
    start(UCC_THREAD_SINGLE);
    int one = 1, sum;
    ucc_coll_args_t args = flagged(allreduce_of(&one, &sum, 1), UCC_COLL_ARGS_FLAG_TIMEOUT);
    double ample[] = {1000, 1e300, INFINITY};
    for (int i = 0; i < LENGTH(ample); i++) args.timeout = ample[i], run(args, world);

    if (rank == 0) {
        struct watcher watcher = {.finalizes = false};
        args = watched(args, &watcher), args.timeout = 0.05;
        OK(ucc_collective_init(&args, &watcher.request, world));
        usleep(60000); /* The clock starts at post. */
        double posted = now();
        OK(ucc_collective_post(watcher.request));
        REFUSED(await(watcher.request), UCC_ERR_TIMED_OUT, "timed out");
        CHECK(now() - posted >= 0.05 && watcher.calls == 1 && watcher.status == UCC_ERR_TIMED_OUT);
        OK(ucc_collective_finalize(watcher.request));
    }
    meet();
    stop();
}

SCENARIO(requests_in_the_wrong_state) {
    start(UCC_THREAD_SINGLE);
    ucc_coll_args_t args = arguments(BARRIER);
    ucc_coll_req_h request;
    OK(ucc_collective_init(&args, &request, world));
    OK(ucc_collective_finalize(request));

    OK(ucc_collective_init(&args, &request, world));
    if (rank == 0) {
        OK(ucc_collective_post(request));
        REFUSED(ucc_collective_post(request), UCC_ERR_INVALID_PARAM, "while running");
        REFUSED(ucc_collective_finalize(request), UCC_ERR_INVALID_PARAM, "while running");
    }
    meet();
    if (rank != 0) OK(ucc_collective_post(request));
    OK(await(request));
    REFUSED(ucc_collective_post(request), UCC_ERR_INVALID_PARAM, "not persistent");
    OK(ucc_collective_finalize(request));
    REFUSED(ucc_collective_finalize(request), UCC_ERR_INVALID_PARAM, "twice");
    check_world();
    stop();
}

static ucc_ev_t awaited;

static void *wait_for_event(void *ee) {
    OK(ucc_ee_wait(ee, &awaited));
    return NULL;
}

SCENARIO(triggered_post) {
    start(UCC_THREAD_MULTIPLE);
    ucc_ee_h thread, stream, none;
    OK(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_CPU_THREAD}, &thread));
    OK(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_CUDA_STREAM}, &stream));
    REFUSED(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_UNKNOWN}, &none), UCC_ERR_INVALID_PARAM, "ee_type 3");

    int one = 1, sum = 0;
    ucc_coll_args_t calls[] = {allreduce_of(&one, &sum, 1), arguments(BARRIER), allreduce_of(NULL, NULL, 0)};
    ucc_ev_t trigger = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE}, *event;
    for (int i = 0; i < LENGTH(calls); i++) {
        OK(ucc_collective_init(&calls[i], &trigger.req, world));
        OK(ucc_collective_triggered_post(thread, &trigger));
        OK(ucc_ee_get_event(thread, &event));
        CHECK(event->ev_type == UCC_EVENT_COLLECTIVE_POST && event->req == trigger.req);
        OK(ucc_ee_ack_event(thread, event));
        finish(trigger.req);
    }
    CHECK_EQ(sum, ranks);

    OK(ucc_collective_init(&calls[1], &trigger.req, world));
    REFUSED(ucc_collective_triggered_post(stream, &trigger), UCC_ERR_NOT_SUPPORTED, "GPU stream");
    REFUSED(ucc_collective_triggered_post(thread, &(ucc_ev_t){UCC_EVENT_OVERFLOW, .req = trigger.req}),
            UCC_ERR_NOT_IMPLEMENTED, "UCC_EVENT_COMPUTE_COMPLETE");
    CHECK_EQ(ucc_collective_test(trigger.req), UCC_OPERATION_INITIALIZED);
    OK(ucc_ee_set_event(thread, &trigger));
    REFUSED(ucc_ee_get_event(thread, &event), UCC_ERR_NOT_FOUND, NULL);

    pthread_t waiter;
    CHECK(!pthread_create(&waiter, NULL, wait_for_event, thread));
    OK(ucc_collective_triggered_post(thread, &trigger));
    CHECK(!pthread_join(waiter, NULL));
    CHECK(awaited.ev_type == UCC_EVENT_COLLECTIVE_POST && awaited.req == trigger.req);
    finish(trigger.req);

    stop();
    OK(ucc_ee_destroy(thread));
    OK(ucc_ee_destroy(stream));
}
