/* tutti_mem_alloc() and tutti_mem_free(). */
#include <sys/wait.h>

#include "harness.h"

enum { COUNT = 100003 };

static int *zero_copy_ints(size_t count) {
    void *memory;
    OK(tutti_mem_alloc(&memory, count * sizeof(int)));
    return memory;
}

SCENARIO(zero_copy_memory_outlives_contexts) {
    /* The last rank uses ordinary memory for its input. */
    int *src = rank < ranks - 1 ? zero_copy_ints(COUNT) : malloc(COUNT * sizeof(int));
    int *dst = zero_copy_ints(COUNT);
    for (int round = 0; round < 2; round++) {
        start(UCC_THREAD_SINGLE);
        for (int i = 0; i < COUNT; i++) src[i] = i + round * rank;
        run(allreduce_of(src, dst, COUNT), world);
        stop();
        for (int i = 0; i < COUNT; i++) CHECK_EQ(dst[i], i * ranks + round * ranks * (ranks - 1) / 2);
    }
    OK(tutti_mem_free(dst));
    if (rank < ranks - 1) OK(tutti_mem_free(src));
}

SCENARIO(zero_copy_refusals) {
    void *memory = &memory;
    REFUSED(tutti_mem_alloc(NULL, 8), UCC_ERR_INVALID_PARAM, "tutti_mem_alloc: ptr is NULL");
    REFUSED(tutti_mem_alloc(&memory, SIZE_MAX), UCC_ERR_NO_MEMORY, "the machine has");
    CHECK(!memory);

    int *empty = zero_copy_ints(0), *pair = zero_copy_ints(2);
    CHECK(empty && empty != pair && pair[0] == 0 && pair[1] == 0);
    REFUSED(tutti_mem_free(NULL), UCC_ERR_INVALID_PARAM, "tutti_mem_free: ptr is NULL");
    REFUSED(tutti_mem_free(&memory), UCC_ERR_INVALID_PARAM, "did not come from tutti_mem_alloc");
    REFUSED(tutti_mem_free(pair + 1), UCC_ERR_INVALID_PARAM, "did not come from tutti_mem_alloc");
    OK(tutti_mem_free(pair));
    REFUSED(tutti_mem_free(pair), UCC_ERR_INVALID_PARAM, "already freed");
    OK(tutti_mem_free(empty));
}

SCENARIO(a_forked_child_shares_zero_copy_memory) {
    int *shared = zero_copy_ints(1), status;
    if (fork() == 0) {
        *shared = 7;
        OK(tutti_mem_free(shared));
        *zero_copy_ints(1) = 8;
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    CHECK_EQ(*shared, 7);
    CHECK_EQ(*zero_copy_ints(1), 0);
}
