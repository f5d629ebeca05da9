/* A stand-in for NCCL, which drives one version of the tuner ABI: nccl_tuner LIBRARY VERSION rows|none */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

enum { BROADCAST, REDUCE, ALLGATHER, REDUCESCATTER, ALLREDUCE, SENDRECV };
enum { TREE, RING, COLLNET_DIRECT, COLLNET_CHAIN, NVLS, NVLS_TREE, PAT, ALGORITHMS };
enum { LL, LL128, SIMPLE, PROTOCOLS };
enum { NONE = -1 };

typedef void (*logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

/* Every version's table is a name and then functions, of which the last is read only in version 6. */
struct table {
    const char *name;
    union {
        int (*v2)(size_t ranks, size_t nodes, logger, void **context);
        int (*v5)(void **context, uint64_t id, size_t ranks, size_t nodes, logger, void *domains, void *constants);
    } init;
    union {
        int (*v2)(void *, int collective, size_t, int collnet, int nvls, int pipe_ops, int *, int *, int *channels);
        int (*v3)(void *, int collective, size_t, int pipe_ops, float **costs, int, int, int *channels);
        int (*v4)(void *, int collective, size_t, int pipe_ops, float **costs, int, int, int registered, int *channels);
    } choose;
    int (*finalize)(void *);
    void *chunk_size;
};

struct call {
    int collective;
    size_t bytes;
    int pipe_ops, registered, has_nvls;
};

static const struct table *tuner;
static int version;

static void print(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    CHECK(subsystems == 0x40 && file && line >= 0 && (level == 2 || level == 3));
    va_list arguments;
    va_start(arguments, format);
    printf(level == 2 ? "WARN " : "INFO ");
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
}

static void *open_communicator(size_t ranks, size_t nodes, logger log) {
    void *context = NULL;
    CHECK_EQ(version < 5 ? tuner->init.v2(ranks, nodes, log, &context)
                         : tuner->init.v5(&context, 77, ranks, nodes, log, NULL, NULL), 0);
    return context;
}

/* Asks about a call, and checks that the chosen pair and the channels are all that changed. */
static void expect(void *context, struct call call, int algorithm, int protocol, int channels) {
    int got[3] = {NONE, NONE, 0};
    if (version == 2) {
        CHECK_EQ(tuner->choose.v2(context, call.collective, call.bytes, 0, call.has_nvls, call.pipe_ops, &got[0],
                                  &got[1], &got[2]), 0);
    } else {
        /* The first NCCL with version 3 had no PAT, and so a shorter table. */
        int algorithms = version == 3 ? PAT : ALGORITHMS;
        float costs[ALGORITHMS][PROTOCOLS], before[ALGORITHMS][PROTOCOLS];
        for (int a = 0; a < ALGORITHMS; a++)
            for (int p = 0; p < PROTOCOLS; p++)
                costs[a][p] = a == COLLNET_DIRECT || a == COLLNET_CHAIN || (a == NVLS && !call.has_nvls) ? -1 : 5 + a;
        memcpy(before, costs, sizeof costs);
        CHECK_EQ(version == 3 ? tuner->choose.v3(context, call.collective, call.bytes, call.pipe_ops, (float **)costs,
                                                 algorithms, PROTOCOLS, &got[2])
                              : tuner->choose.v4(context, call.collective, call.bytes, call.pipe_ops, (float **)costs,
                                                 algorithms, PROTOCOLS, call.registered, &got[2]), 0);
        for (int a = 0; a < ALGORITHMS; a++)
            for (int p = 0; p < PROTOCOLS; p++)
                if (costs[a][p] != before[a][p]) {
                    CHECK(costs[a][p] == 0 && got[0] == NONE);
                    got[0] = a, got[1] = p;
                }
    }
    if (got[0] != algorithm || got[1] != protocol || got[2] != channels)
        FAIL("collective %d of %zu bytes got %d/%d on %d channels", call.collective, call.bytes, got[0], got[1], got[2]);
}

int main(int count, char **arguments) {
    CHECK_EQ(count, 4);
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) FAIL("%s", dlerror());
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclTunerPlugin_v%d", version = atoi(arguments[2]));
    CHECK((tuner = dlsym(library, symbol)) && !strcmp(tuner->name, "tutti"));
    CHECK(version < 6 || !tuner->chunk_size);

    void *large = open_communicator(16, 2, print), *small = open_communicator(2, 1, NULL);
    if (!strcmp(arguments[3], "none")) {
        expect(large, (struct call){ALLREDUCE, 8, 1}, NONE, NONE, 0);
    } else {
        expect(large, (struct call){ALLREDUCE, 7, 1}, NONE, NONE, 0);
        expect(large, (struct call){ALLREDUCE, 8, 1}, TREE, LL, 4);
        expect(large, (struct call){ALLREDUCE, 65536, 1}, TREE, LL, 4);
        expect(small, (struct call){ALLREDUCE, 65536, 1}, RING, LL128, 0);
        expect(large, (struct call){ALLREDUCE, 65537, 1}, RING, LL128, 0);
        expect(large, (struct call){ALLREDUCE, (size_t)1 << 40, 1, .has_nvls = 1}, NVLS, SIMPLE, 16);
        expect(large, (struct call){BROADCAST, 8, 1}, RING, SIMPLE, 2);
        expect(large, (struct call){REDUCE, 8, 1}, NONE, NONE, 0);
        expect(large, (struct call){REDUCE, 8, 3}, RING, LL, 3);
        expect(large, (struct call){ALLGATHER, 8, 1}, version < 4 ? RING : PAT, SIMPLE, 0);
        expect(large, (struct call){REDUCESCATTER, 8, 1}, RING, LL, 5);
        expect(large, (struct call){REDUCESCATTER, 8, 1, .registered = 1}, RING, LL, version < 4 ? 5 : 6);
        expect(large, (struct call){SENDRECV, 8, 1}, NONE, NONE, 0);
    }
    CHECK_EQ(tuner->finalize(large), 0);
    CHECK_EQ(tuner->finalize(small), 0);
    CHECK_EQ(dlclose(library), 0);
    return 0;
}
