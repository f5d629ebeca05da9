/* Gives zero-copy buffers to the models of the ranks whose bits are set in $ZERO_COPY_RANKS. */
#include "harness.h"

static int chosen;

static void *allocate(size_t size) {
    void *buffer;
    if (!(chosen >> rank & 1)) return malloc(size);
    OK(tutti_mem_alloc(&buffer, size));
    return buffer;
}

static void release(void *buffer) {
    if (chosen >> rank & 1) OK(tutti_mem_free(buffer));
    else free(buffer);
}

__attribute__((constructor)) static void choose_memory(void) {
    if (!getenv("ZERO_COPY_RANKS")) return;
    chosen = atoi(getenv("ZERO_COPY_RANKS"));
    model_memory = (struct allocator){allocate, release};
}
