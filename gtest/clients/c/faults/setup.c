/* A rank that is killed while the contexts meet. The out-of-band channel then fails, as MPI's would. */
#include "trial.h"

#include <sys/wait.h>

enum { ROUNDS = 4 };

static ucc_oob_coll_t inner;
/* The last rank gives its part of this many rounds. */
static int given, current;

static bool is_victim(void) { return rank == ranks - 1; }

static bool has_victim_died(void) { return seats[ranks - 1].notes[0] > given; }

static ucc_status_t start_round(void *mine, void *all, size_t size, void *info, void **request) {
    if (++current > given && is_victim()) raise(SIGKILL);
    return inner.allgather(mine, all, size, info, request);
}

static ucc_status_t test_round(void *request) {
    static bool is_held;
    usleep(500);
    if (current > given) return has_victim_died() ? UCC_ERR_NO_MESSAGE : UCC_INPROGRESS;
    ucc_status_t status = is_held ? UCC_OK : inner.req_test(request);
    if (current == ROUNDS && is_victim()) raise(SIGKILL);
    /* The victim ends its set-up and dies before the others have begun to watch it. */
    is_held = status == UCC_OK && given == ROUNDS && current == ROUNDS - 1 && !is_victim() && !has_victim_died();
    return is_held ? UCC_INPROGRESS : status;
}

static ucc_status_t free_round(void *request) { return current > given ? UCC_OK : inner.req_free(request); }

static ucc_status_t set_up(void) {
    ucc_context_config_h config;
    ucc_context_h made;
    ucc_context_params_t params = {UCC_CONTEXT_PARAM_FIELD_OOB, .oob = inner = channel(given, rank, ranks)};
    params.oob.allgather = start_round, params.oob.req_test = test_round, params.oob.req_free = free_round;
    current = 0;
    OK(ucc_context_config_read(lib, NULL, &config));
    ucc_status_t status = ucc_context_create(lib, &params, config, &made);
    ucc_context_config_release(config);
    if (status == UCC_OK) context = made;
    return status;
}

/* For each moment of death, a child takes the last rank's place. */
static void provide_victims(void) {
    for (given = 0; given <= ROUNDS; given++) {
        int status;
        meet();
        if (fork() == 0) lib = make_lib(NULL, UCC_THREAD_SINGLE), set_up(), _exit(1);
        CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        seats[rank].notes[0] = given + 1;
    }
}

SCENARIO(a_death_during_set_up) {
    if (is_victim()) return provide_victims();
    lib = make_lib(NULL, UCC_THREAD_SINGLE);
    int descriptors = count_descriptors();
    for (given = 0; given < ROUNDS; given++) {
        meet();
        CHECK(set_up() != UCC_OK);
        CHECK_EQ(count_descriptors(), descriptors);
    }
    meet();
    OK(set_up());
    world = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
    capture_log();
    CHECK_EQ(attempt(world, BARRIER, 0, 0), UCC_ERR_NO_MESSAGE);
    check_holds(captured_log(), ") died");
    stop();
}
