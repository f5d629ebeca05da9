/* What both benchmarks need of UCC's C interface. Ranks may be threads or forked processes. */
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucc/api/ucc.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition), _Exit(1)))
#define OK(call) REQUIRE((call) == UCC_OK)

enum { MOST_RANKS = 64, MOST_BYTES_FROM_A_RANK = 1 << 14 };

static int ranks;
static struct board {
    pthread_barrier_t barrier;
    _Atomic int arrivals, rounds;
    char gathered[2][MOST_RANKS * MOST_BYTES_FROM_A_RANK];
} *board;

static void *map_shared(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

static void open_board(int size) {
    pthread_barrierattr_t shared;
    REQUIRE(size >= 2 && size <= MOST_RANKS);
    ranks = size, board = map_shared(sizeof *board);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    REQUIRE(pthread_barrier_init(&board->barrier, &shared, ranks) == 0);
}

/* It sleeps, so a rank that waits outside the library does no work. */
static void meet(void) { pthread_barrier_wait(&board->barrier); }

struct exchange {
    int rank, round;
    void *all;
    size_t size;
};

static ucc_status_t start_allgather(void *mine, void *all, size_t size, void *info, void **request) {
    struct exchange *exchange = *request = info;
    REQUIRE(size <= MOST_BYTES_FROM_A_RANK);
    exchange->all = all, exchange->size = size, exchange->round++;
    memcpy(board->gathered[exchange->round % 2] + exchange->rank * size, mine, size);
    if (++board->arrivals == exchange->round * ranks) {
        board->rounds++;
        syscall(SYS_futex, &board->rounds, FUTEX_WAKE, ranks, NULL);
    }
    return UCC_OK;
}

/* It sleeps too, but not for long: the library may still have peers to answer. */
static ucc_status_t test_allgather(void *request) {
    struct exchange *exchange = request;
    syscall(SYS_futex, &board->rounds, FUTEX_WAIT, exchange->round - 1, &(struct timespec){.tv_nsec = 20000000});
    if (board->rounds < exchange->round) return UCC_INPROGRESS;
    memcpy(exchange->all, board->gathered[exchange->round % 2], ranks * exchange->size);
    return UCC_OK;
}

static ucc_status_t free_allgather(void *request __attribute__((unused))) { return UCC_OK; }

static ucc_lib_h make_lib(void) {
    ucc_lib_params_t params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_lib_config_h config;
    ucc_lib_h lib;
    OK(ucc_lib_config_read(NULL, NULL, &config));
    OK(ucc_init(&params, config, &lib));
    ucc_lib_config_release(config);
    return lib;
}

static ucc_context_h make_context(ucc_lib_h lib, int rank) {
    struct exchange exchange = {.rank = rank};
    ucc_context_params_t params = {
        .mask = UCC_CONTEXT_PARAM_FIELD_OOB,
        .oob = {start_allgather, test_allgather, free_allgather, &exchange, ranks, rank},
    };
    ucc_context_config_h config;
    ucc_context_h context;
    OK(ucc_context_config_read(lib, NULL, &config));
    OK(ucc_context_create(lib, &params, config, &context));
    ucc_context_config_release(config);
    return context;
}

/* The team of all ranks, from a map. */
static ucc_team_h make_team(ucc_context_h context, int rank) {
    ucc_team_params_t params = {
        .mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_EP_MAP,
        .ep = rank,
        .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
        .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = ranks},
    };
    ucc_team_h team;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    OK(ucc_team_create_test(team));
    return team;
}

/* A call on two floats, which sums them if it reduces and has rank 0 for any root. */
static ucc_coll_args_t small_call(ucc_coll_type_t type, float *src, float *dst) {
    return (ucc_coll_args_t){
        .coll_type = type,
        .src.info = {src, 2, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_UNKNOWN},
        .dst.info = {dst, 2, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_UNKNOWN},
        .op = UCC_OP_SUM,
    };
}
