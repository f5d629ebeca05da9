/* Ranks that die or leave, and how the others go on. */
#include "trial.h"

#include <dlfcn.h>
#include <sys/resource.h>

enum { VICTIM = 2 };

/* Concludes a call that needs the victim, with the log being captured. */
static void check_named(struct trial *trial, const char *fate, double allowance) {
    char name[64];
    CHECK_EQ(conclude(trial), UCC_ERR_NO_MESSAGE);
    double delay = now() - seats[VICTIM].notes[0];
    const char *log = captured_log();
    snprintf(name, sizeof name, ", pid %d) %s", seats[VICTIM].pid, fate);
    check_holds(log, "rank 2 (host ");
    check_holds(log, name);
    printf("%s: rank %d knew after %.3f s that one %s\n", getenv("UCC_TLS"), rank, delay, fate);
    CHECK(delay < allowance + PROMPT_SECONDS);
}

static void check_next_call_names(const char *fate, double allowance) {
    struct trial trial = {0};
    capture_log();
    prepare(&trial, world, ALLREDUCE, 5, 0);
    post(&trial, world);
    check_named(&trial, fate, allowance);
}

/* The survivors form teams in both ways, and then leave without waiting for anyone. */
static void go_on(void) {
    int members[MAX_RANKS];
    uint64_t map[MAX_RANKS];
    for (int i = 0; i < ranks - 1; i++) map[i] = members[i] = i + (i >= VICTIM);
    ucc_ep_map_t array = {UCC_EP_MAP_ARRAY, .ep_num = ranks - 1, .array = {map, sizeof *map}};
    ucc_team_h teams[2] = {make_team(mapped(array, rank - (rank > VICTIM)))};
    OK(tutti_team_shrink(world, &teams[1]));
    for (int i = 0; i < 2; i++) {
        check_members(teams[i], members, ranks - 1);
        OK(attempt(teams[i], ALLTOALL, LARGE, 0));
        OK(ucc_team_destroy(teams[i]));
    }
    double began = now();
    stop();
    CHECK(now() - began < PROMPT_SECONDS);
}

SCENARIO(a_death_before_a_call_is_named) {
    start(UCC_THREAD_SINGLE);
    meet();
    if (rank == VICTIM) die();
    check_next_call_names("died", 0);
    go_on();
}

SCENARIO(a_death_during_a_call_is_named) {
    struct trial trials[3] = {0};
    start(UCC_THREAD_SINGLE);
    check_world();
    meet();
    capture_log();
    for (int i = 0; i < 3; i++) {
        prepare(&trials[i], world, (enum kind[]){ALLREDUCE, ALLTOALL, ALLGATHER}[i], 4 * LARGE, 0);
        /* The others start while the victim's first messages are waiting for them. */
        if (rank == VICTIM) post(&trials[i], world);
        OK(ucc_context_progress(context));
    }
    meet();
    for (int i = 0; i < 3 && rank != VICTIM; i++) post(&trials[i], world);
    meet();
    if (rank == VICTIM) die();
    check_named(&trials[0], "died during the call", 0);
    /* It may have given some rank all that it needs, and then the data is checked. */
    conclude(&trials[1]), conclude(&trials[2]);
    go_on();
}

SCENARIO(a_forked_child_hides_no_death) {
    start(UCC_THREAD_SINGLE);
    check_world();
    meet();
    if (rank == VICTIM) {
        if (fork() != 0) die();
        for (int i = 0; i < 2000 && !seats[0].notes[0]; i++) usleep(10000);
        _exit(0);
    }
    check_next_call_names("died", 0);
    go_on();
    seats[0].notes[0] = 1;
}

SCENARIO(a_death_on_another_host_is_named) {
    start(UCC_THREAD_SINGLE);
    check_world();
    meet();
    seats[rank].notes[0] = now();
    if (rank == VICTIM) _exit(0);
    check_next_call_names("died", 0);
    go_on();
}

SCENARIO(a_lost_host_is_named) {
    setenv("UCC_HOST_TIMEOUT", "3", 1);
    start(UCC_THREAD_SINGLE);
    check_world();
    meet();
    if (rank == VICTIM) {
        CHECK_EQ(system("ip link set eth0 down"), 0);
        seats[rank].notes[0] = now();
    }
    meet();
    if (rank != VICTIM) check_next_call_names("dropped off the network", 3), go_on();
    meet();
}

/* In a gather, the others need nothing from the root, which comes long after they have gone. */
SCENARIO(ranks_that_finish_and_go_fail_nobody) {
    struct trial trial = {0};
    setenv("UCC_TL_SHM_TUNE", "gather:@linear", 1), setenv("UCC_TL_TCP_TUNE", "gather:@linear", 1);
    setenv("UCC_TL_UCP_TUNE", "gather:@linear", 1);
    start(UCC_THREAD_SINGLE);
    check_world();
    capture_log();
    if (rank == 1) usleep(1500000);
    prepare(&trial, world, GATHER, 3, 0);
    post(&trial, world);
    ucc_status_t status = conclude(&trial);
    check_log(NULL, __FILE__, __LINE__);
    OK(status);
    if (rank == 2) exit(0);
    if (rank == 3) _exit(0);
    stop();
}

/* Of 8 ranks, rank 3 watches all but ranks 0 and 6. It goes just after those, while the root waits for rank 6. */
SCENARIO(the_last_of_its_neighbours_to_go_is_heard) {
    setenv("UCC_TL_SHM_TUNE", "gather:@linear", 1), setenv("UCC_TL_TCP_TUNE", "gather:@linear", 1);
    start(UCC_THREAD_SINGLE);
    meet();
    if (rank == 6) {
        while (!seats[3].notes[1]) usleep(1000);
        usleep(1500000);
    }
    OK(attempt(world, GATHER, 3, 0));
    for (int other = 1; rank == 3 && other < ranks; other++)
        while (other != 3 && other != 6 && !seats[other].notes[1]) usleep(100);
    stop();
    seats[rank].notes[1] = 1;
}

SCENARIO(leaving_early_is_named) {
    start(UCC_THREAD_SINGLE);
    if (rank == 1) return stop();
    capture_log();
    CHECK_EQ(attempt(world, BARRIER, 0, 0), UCC_ERR_NO_MESSAGE);
    check_holds(captured_log(), "destroyed its context without entering the call");
    stop();
}

static void last_call(void) {
    if (rank == 1) usleep(300000);
    check_world();
}

SCENARIO(exit_handlers_may_make_calls) {
    atexit(last_call);
    start(UCC_THREAD_SINGLE);
}

/* Rank 3 dies while the others are waiting for it in the shrink. */
SCENARIO(a_shrink_outlives_another_death) {
    ucc_team_h survivors, again;
    start(UCC_THREAD_SINGLE);
    meet();
    if (rank == VICTIM) die();
    if (rank == 3) usleep(200000), die();
    if (rank == 4) usleep(400000);
    OK(tutti_team_shrink(world, &survivors));
    check_members(survivors, (int[]){0, 1, 4}, 3);
    OK(tutti_team_shrink(survivors, &again));
    check_members(again, (int[]){0, 1, 4}, 3);
    stop();
}

/* The library is started with $PREFIX, or by the file $CALLER. */
SCENARIO(a_refusal_and_then_a_failure) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    ucc_lib_h (*init)(void) = getenv("CALLER") ? dlsym(dlopen(getenv("CALLER"), RTLD_NOW), "init") : NULL;
    ucc_oob_coll_t oob = channel(0, rank, ranks);
    context = make_context(lib = init ? init() : make_lib(getenv("PREFIX"), UCC_THREAD_SINGLE), &oob);
    world = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
    meet();
    if (rank == 1) die();
    ucc_coll_args_t args = allreduce_of(NULL, &rank, 1);
    CHECK_EQ(ucc_collective_init(&args, &(ucc_coll_req_h){0}, world), UCC_ERR_INVALID_PARAM);
    dprintf(1, "the refusal returned\n");
    CHECK_EQ(attempt(world, BARRIER, 0, 0), UCC_ERR_NO_MESSAGE);
    stop();
}
