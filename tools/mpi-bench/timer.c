/* Preloaded into a program under Open MPI: adds up the time inside blocking collectives.
 *
 * It must come before Tutti in LD_PRELOAD. It takes PMPI_X as well as MPI_X, because Open MPI's Fortran
 * bindings call only those, and counts a call that passes through both once. At exit each rank writes
 * lines of "COLLECTIVE CALLS SECONDS" to timer.PID in its working directory.
 *
 * Open MPI has no large-count calls, but Tutti exports them, and mpi4py uses them wherever they exist.
 * So LARGE_COUNTS is defined only for a job on Tutti. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define COLLECTIVES(X)                                                                                   \
    X(Allgather) X(Allgatherv) X(Allreduce) X(Alltoall) X(Alltoallv) X(Alltoallw) X(Barrier) X(Bcast)    \
    X(Exscan) X(Gather) X(Gatherv) X(Reduce) X(Reduce_scatter) X(Reduce_scatter_block) X(Scan) X(Scatter) \
    X(Scatterv)

/* No collective has more than nine arguments, and each is a pointer or an integer. */
#define PARAMETERS void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i
typedef int collective(PARAMETERS);

struct total {
    atomic_long calls, nanoseconds;
};

static _Thread_local int is_inside __attribute__((tls_model("initial-exec")));

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static collective *find_next(const char *symbol) {
    collective *next = dlsym(RTLD_NEXT, symbol);
    /* Python loads the MPI privately. */
    return next ? next : dlsym(dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD), symbol);
}

static inline int timed(struct total *total, collective *next, PARAMETERS) {
    if (is_inside) return next(a, b, c, d, e, f, g, h, i);
    is_inside = 1;
    long start = now();
    int status = next(a, b, c, d, e, f, g, h, i);
    total->nanoseconds += now() - start;
    total->calls++;
    is_inside = 0;
    return status;
}

#define WRAP(name, symbol)                                     \
    int symbol(PARAMETERS) {                                   \
        static collective *_Atomic next;                       \
        if (!next) next = find_next(#symbol);                  \
        return timed(&name, next, a, b, c, d, e, f, g, h, i); \
    }

#define DEFINE(name) static struct total name; WRAP(name, MPI_##name) WRAP(name, PMPI_##name)
COLLECTIVES(DEFINE)

#ifdef LARGE_COUNTS
#define DEFINE_LARGE(name) WRAP(name, MPI_##name##_c)
COLLECTIVES(DEFINE_LARGE)
#endif

static void write_total(const char *name, const struct total *total) {
    if (total->calls == 0) return;
    char path[32];
    snprintf(path, sizeof path, "timer.%d", getpid());
    FILE *file = fopen(path, "a");
    if (!file) return perror(path);
    fprintf(file, "%s %ld %.9f\n", name, (long)total->calls, total->nanoseconds / 1e9);
    fclose(file);
}

#define WRITE(name) write_total(#name, &name);
__attribute__((destructor)) static void write_totals(void) { COLLECTIVES(WRITE) }
