/* What the test programs share. Each ends by printing how many calls rank 0 expects Tutti to have served. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition, ...)                                                       \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "FAILED %s:%d: %s:", __FILE__, __LINE__, #condition);   \
            fprintf(stderr, " " __VA_ARGS__);                                       \
            fprintf(stderr, "\n");                                                  \
            _Exit(1);                                                               \
        }                                                                           \
    } while (0)

#define LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))

/* The MPI's own function, past the front. */
#define HOST(name) ((__typeof__(&MPI_##name))host_function("PMPI_" #name))

static inline void *host_function(const char *name) {
    static void *library;
    Dl_info info;
    if (!library && dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &info))
        library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *function = dlsym(library, name);
    CHECK(function, "%s", name);
    return function;
}

static inline int rank_in(MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

static inline int size_of(MPI_Comm comm) {
    int size;
    MPI_Comm_size(comm, &size);
    return size;
}
