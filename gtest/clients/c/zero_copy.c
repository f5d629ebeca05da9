/* tutti_mem_alloc() and tutti_mem_free(). */
#include <sys/mman.h>
#include <sys/syscall.h>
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

static void await_child(void) {
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

SCENARIO(a_forked_child_keeps_its_writes) {
    volatile int *data = zero_copy_ints(COUNT);
    data[0] = data[COUNT - 1] = 1;
    if (fork() == 0) {
        CHECK_EQ(data[0], 1);
        data[0] = 2;
        volatile int *own = zero_copy_ints(1);
        *own = 8;
        if (fork() == 0) {
            CHECK(data[0] == 2 && data[COUNT - 1] == 1 && *own == 8);
            data[0] = data[COUNT - 1] = *own = 3;
            _exit(0);
        }
        await_child();
        CHECK(data[0] == 2 && data[COUNT - 1] == 1 && *own == 8);
        OK(tutti_mem_free((void *)data));
        _exit(0);
    }
    await_child();
    CHECK(data[0] == 1 && data[COUNT - 1] == 1);
    CHECK_EQ(*zero_copy_ints(1), 0);
}

static void *volatile last_replaced;

/* A test double of the hook by which UCX and libfabric learn that a range has lost its pages. */
void *mmap(void *address, size_t len, int access, int flags, int file, off_t offset) {
    if (flags & MAP_FIXED) last_replaced = address;
    return (void *)syscall(SYS_mmap, address, len, access, flags, file, offset);
}

SCENARIO(memory_hooks_see_zero_copy_buffers) {
    int *data = zero_copy_ints(COUNT);
    CHECK(last_replaced == data);
    last_replaced = NULL;
    OK(tutti_mem_free(data));
    CHECK(last_replaced == data);
}
