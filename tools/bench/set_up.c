/* Sets up a job of forked ranks and then more teams, and prints what that cost: set_up RANKS TEAMS
 *
 * Each line has a name, and the mean over the ranks. Times are in microseconds. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "ranks.h"

enum { DEADLINE_SECONDS = 150 };

enum {
    CONTEXT, PROCESSOR, ALLOCATIONS, ALLOCATED, HEAP, RESIDENT,
    FIRST_TEAM, TEAM, TEAM_ALLOCATED, CALL, TEAM_AND_CALL, FIGURES
};
static const char *const NAMES[FIGURES] = {
    "context", "processor", "allocations", "allocated", "heap", "resident",
    "first_team", "team", "team_allocated", "call", "team_and_call",
};

/* These take the place of glibc's functions in the library too. */
static _Thread_local volatile long allocations, allocated;
static void count(size_t bytes) { allocations++, allocated += bytes; }
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t size) { return count(size), __libc_malloc(size); }
void *calloc(size_t number, size_t size) { return count(number * size), __libc_calloc(number, size); }
void *realloc(void *old, size_t size) { return count(size), __libc_realloc(old, size); }
int posix_memalign(void **out, size_t alignment, size_t size) {
    return count(size), (*out = memalign(alignment, size)) ? 0 : ENOMEM;
}

static int rank;
static ucc_context_h context;

static double microseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static double now(void) { return microseconds(CLOCK_MONOTONIC); }

static long heap_bytes(void) { return mallinfo2().uordblks + mallinfo2().hblkhd; }

/* Private and shared memory, but not the pages of the program's files. */
static long resident_bytes(void) {
    char status[8192] = {0};
    int file = open("/proc/self/status", O_RDONLY);
    REQUIRE(read(file, status, sizeof status - 1) > 0 && close(file) == 0);
    long private, shared;
    REQUIRE(sscanf(strstr(status, "RssAnon:"), "RssAnon: %ld kB RssFile: %*d kB RssShmem: %ld", &private, &shared) == 2);
    return 1024 * (private + shared);
}

/* Lines the ranks up, and leaves a mark in a trace of their system calls. */
static void mark(void) {
    meet();
    if (rank == 0) getppid();
    meet();
}

/* Runs an allreduce, and gives the time of its init. */
static double allreduce(ucc_team_h team) {
    static float ones[2] = {1, 1}, sums[2];
    ucc_coll_args_t args = small_call(UCC_COLL_TYPE_ALLREDUCE, ones, sums);
    ucc_coll_req_h request;
    sums[1] = 0;
    double start = now();
    OK(ucc_collective_init(&args, &request, team));
    double init = now() - start;
    OK(ucc_collective_post(request));
    while (ucc_collective_test(request) == UCC_INPROGRESS) OK(ucc_context_progress(context));
    OK(ucc_collective_test(request));
    OK(ucc_collective_finalize(request));
    REQUIRE(sums[1] == ranks);
    return init;
}

/* The life of a team that runs one allreduce. It gives the time apart from running that, and so
 * includes what the library leaves to a team's first call. */
static double brief_team(void) {
    double start = now();
    ucc_team_h team = make_team(context, rank);
    double own = now() - start;
    own += allreduce(team);
    start = now();
    OK(ucc_team_destroy(team));
    return own + now() - start;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int length) {
    qsort(values, length, sizeof *values, ascending);
    return values[length / 2];
}

static void measure_context(double *figures) {
    ucc_lib_h lib = make_lib();
    long resident = resident_bytes(), heap = heap_bytes();
    mark();
    double start = now(), processor = microseconds(CLOCK_PROCESS_CPUTIME_ID);
    allocations = allocated = 0;
    context = make_context(lib, rank);
    meet();
    figures[CONTEXT] = now() - start, figures[PROCESSOR] = microseconds(CLOCK_PROCESS_CPUTIME_ID) - processor;
    mark();
    figures[ALLOCATIONS] = allocations, figures[ALLOCATED] = allocated, figures[HEAP] = heap_bytes() - heap;
    figures[FIRST_TEAM] = brief_team();
    figures[RESIDENT] = resident_bytes() - resident;
}

static void measure_teams(double *figures, int teams) {
    double own[teams], whole[teams], calls[teams];
    ucc_team_h standing = make_team(context, rank);
    for (int turn = 0; turn < teams; turn++) {
        double start = now();
        allreduce(standing);
        calls[turn] = now() - start;
    }
    allocated = 0;
    OK(ucc_team_destroy(make_team(context, rank)));
    figures[TEAM_ALLOCATED] = allocated;
    for (int turn = 0; turn < teams; turn++) {
        double start = now();
        own[turn] = brief_team();
        whole[turn] = now() - start;
    }
    figures[TEAM] = median(own, teams), figures[TEAM_AND_CALL] = median(whole, teams), figures[CALL] = median(calls, teams);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3 && atoi(argv[2]) > 0);
    open_board(atoi(argv[1]));
    double(*figures)[FIGURES] = map_shared(ranks * sizeof *figures);
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child > 0) continue;
        /* The first failure ends the parent, and with it the other ranks. */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(DEADLINE_SECONDS);
        measure_context(figures[rank]);
        measure_teams(figures[rank], atoi(argv[2]));
        meet();
        OK(ucc_context_destroy(context));
        return 0;
    }
    for (int status; wait(&status) > 0;) REQUIRE(status == 0);
    for (int figure = 0; figure < FIGURES; figure++) {
        double sum = 0;
        for (rank = 0; rank < ranks; rank++) sum += figures[rank][figure];
        printf("%s %.2f\n", NAMES[figure], sum / ranks);
    }
}
