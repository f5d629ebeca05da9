/* Many requests, many threads, and no memory. */
#include "trial.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

enum order { IN_ORDER, OPPOSITE_ORDERS, ONE_RANK_WAITS_FOR_EACH, ONE_TAG, BEHIND_ANOTHER_TEAM, ORDERS };
enum { MANY = 40000 };

static int inputs[MANY], outputs[MANY];
static ucc_coll_req_h requests[MANY];

static double processor_seconds(void) {
    struct timespec time;
    CHECK(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* With the peers away, times a progress call on `count` requests. The best of many tries is taken, in the
 * thread's own processor time, so that other load on the machine does not count. */
static double cost_of_progress(int count) {
    double best = 1e9;
    for (int i = 0; i < count; i++) {
        ucc_coll_args_t args = allreduce_of(inputs + i, outputs + i, 1);
        OK(ucc_collective_init(&args, requests + i, world));
        if (rank == 0) OK(ucc_collective_post(requests[i]));
    }
    for (int try = 0; try < 100 && rank == 0; try++) {
        double start = processor_seconds();
        OK(ucc_context_progress(context));
        double cost = processor_seconds() - start;
        if (cost < best) best = cost;
    }
    meet();
    for (int i = 0; i < count && rank != 0; i++) OK(ucc_collective_post(requests[i]));
    for (int i = 0; i < count; i++) {
        OK(await(requests[i]));
        OK(ucc_collective_finalize(requests[i]));
    }
    return best;
}

SCENARIO(progress_does_not_poll_every_request) {
    start(UCC_THREAD_SINGLE);
    double few = cost_of_progress(MANY / 200), many = cost_of_progress(MANY);
    if (rank == 0 && many > 20 * few) FAIL("200 times the requests cost %.0f times as much", many / few);
    stop();
}

static void run_many(enum order order, enum kind kind, int count, ucc_team_h other) {
    double start = now();
    for (int i = 0; i < count; i++) {
        inputs[i] = i + rank, outputs[i] = rank == 0 ? i : -1;
        ucc_coll_args_t args = kind == BCAST ? bcast_of(outputs + i, 1, 0) : allreduce_of(inputs + i, outputs + i, 1);
        if (order == ONE_TAG) args.mask |= UCC_COLL_ARGS_FIELD_TAG, args.tag = 3;
        OK(ucc_collective_init(&args, requests + i, order == BEHIND_ANOTHER_TEAM && i < count / 2 ? other : world));
    }
    for (int turn = 0; turn < count; turn++) {
        int i = rank != 1                      ? turn
                : order == OPPOSITE_ORDERS     ? count - 1 - turn
                : order == BEHIND_ANOTHER_TEAM ? (turn + count / 2) % count
                                               : turn;
        OK(ucc_collective_post(requests[i]));
        if (rank == 1 && order == ONE_RANK_WAITS_FOR_EACH) OK(await(requests[i]));
        if (rank == 1 && order == BEHIND_ANOTHER_TEAM && i == count - 1)
            for (i = count / 2; i < count; i++) OK(await(requests[i]));
    }
    for (int i = 0; i < count; i++) {
        OK(await(requests[i]));
        OK(ucc_collective_finalize(requests[i]));
        CHECK_EQ(outputs[i], kind == BCAST ? i : ranks * i + ranks * (ranks - 1) / 2);
    }
    if (rank == 0) printf("order %d, kind %d: %d requests took %.3f s\n", order, kind, count, now() - start);
}

SCENARIO(many_requests_end_in_any_order) {
    int count = getenv("REQUESTS") ? atoi(getenv("REQUESTS")) : 3000;
    CHECK(count <= MANY);
    start(UCC_THREAD_SINGLE);
    ucc_team_h other = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
    for (int order = 0; order < ORDERS; order++) run_many(order, ALLREDUCE, count, other), run_many(order, BCAST, count, other);
    OK(ucc_team_destroy(other));
    stop();
}

SCENARIO(many_requests_time_out) {
    start(UCC_THREAD_SINGLE);
    capture_log();
    for (int i = 0; i < 500 && rank == 0; i++) {
        ucc_coll_args_t args = allreduce_of(inputs + i, outputs + i, 1);
        args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_FLAG_TIMEOUT, args.timeout = 0.05;
        OK(ucc_collective_init(&args, requests + i, world));
        OK(ucc_collective_post(requests[i]));
    }
    for (int i = 0; i < 500 && rank == 0; i++) {
        CHECK_EQ(await(requests[i]), UCC_ERR_TIMED_OUT);
        OK(ucc_collective_finalize(requests[i]));
    }
    captured_log();
    meet();
    stop();
}

/* Leaves only small blocks, so that messages of errors can still be made. */
static void exhaust_memory(void) {
    static void *volatile small[2000], *volatile large;
    struct rlimit limit;
    for (size_t i = 0; i < LENGTH(small); i++) small[i] = malloc(4096);
    CHECK(getrlimit(RLIMIT_AS, &limit) == 0);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){memory("VmSize:"), limit.rlim_max}) == 0);
    for (size_t size = 16 << 20; size >= 8192; size /= 2)
        while ((large = malloc(size))) {}
    for (size_t i = 0; i < LENGTH(small); i += 2) free(small[i]);
}

/* Rank 1 wants the last bcast first, and has no room for the ones before it. */
SCENARIO(no_memory_for_early_messages_is_an_error) {
    enum { CALLS = 200, COUNT = 16 << 10 };
    static int data[CALLS][COUNT];
    start(UCC_THREAD_SINGLE);
    check_world();
    for (int i = 0; i < CALLS; i++) {
        ucc_coll_args_t args = bcast_of(data[i], COUNT, 0);
        OK(ucc_collective_init(&args, requests + i, world));
    }
    capture_log();
    if (rank == 1) exhaust_memory();
    meet();
    for (int i = rank == 0 ? 0 : CALLS - 1; i < CALLS; i++) OK(ucc_collective_post(requests[i]));
    if (rank == 1) {
        CHECK_EQ(await(requests[CALLS - 1]), UCC_ERR_NO_MEMORY);
        check_holds(captured_log(), "memory");
        seats[1].notes[0] = 1;
    }
    while (!seats[1].notes[0]) OK(ucc_context_progress(context));
    meet();
    _exit(0);
}

static _Atomic int yields;

/* The library finds this before the C library's. */
int sched_yield(void) {
    yields++;
    return syscall(SYS_sched_yield);
}

static _Atomic bool should_stop;

static void *keep_waiting(void *unused) {
    for (; !should_stop; usleep(20)) OK(ucc_context_progress(context));
    return unused;
}

/* Whether nearly every idle poll of this thread gives up the core. */
static bool yields_when_idle(void) {
    int before = yields;
    for (int poll = 0; poll < 200; poll++) OK(ucc_context_progress(context));
    return yields - before >= 200;
}

SCENARIO(threads_count_as_users_of_cores) {
    cpu_set_t allowed, own;
    pthread_t thread;
    struct trial trial = {0};
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &own);
    CHECK(sched_setaffinity(0, sizeof own, &own) == 0);
    unsetenv("UCC_CROWDED");
    start(UCC_THREAD_MULTIPLE);
    prepare(&trial, world, BARRIER, 0, 0);
    if (rank == 0) {
        post(&trial, world);
        CHECK(!yields_when_idle());
        CHECK(pthread_create(&thread, NULL, keep_waiting, NULL) == 0);
        for (double start = now(); !yields_when_idle();) CHECK(now() - start < 60);
        should_stop = true;
        CHECK(pthread_join(thread, NULL) == 0);
        for (double start = now(); yields_when_idle();) CHECK(now() - start < 60);
    }
    meet();
    if (rank != 0) post(&trial, world);
    OK(conclude(&trial));
    stop();
}
