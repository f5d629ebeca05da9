/* An ordinary OpenSHMEM program, with each collective that Open MPI hands to UCC. */
#define _GNU_SOURCE
#include <shmem.h>

#include "on_tutti.h"

enum { COUNT = 3000, MAX_PES = 8 };

static long sync_words[SHMEM_SYNC_SIZE];

int main(void) {
    check_runs_on_tutti();
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) sync_words[i] = SHMEM_SYNC_VALUE;
    shmem_init();
    int me = shmem_my_pe(), pes = shmem_n_pes();
    CHECK(pes <= MAX_PES);
    int *src = shmem_malloc(MAX_PES * COUNT * sizeof(int)), *dst = shmem_malloc(MAX_PES * COUNT * sizeof(int));
    int *work = shmem_malloc(COUNT * sizeof(int));
    for (int i = 0; i < pes * COUNT; i++) src[i] = 100000 * me + i;
    shmem_barrier_all();

    shmem_broadcast32(dst, src, COUNT, 1, 0, 0, pes, sync_words);
    for (int i = 0; i < COUNT && me != 1; i++) CHECK_EQ(dst[i], 100000 + i);
    shmem_barrier_all();

    shmem_fcollect32(dst, src, COUNT, 0, 0, pes, sync_words);
    for (int i = 0; i < pes * COUNT; i++) CHECK_EQ(dst[i], 100000 * (i / COUNT) + i % COUNT);
    shmem_barrier_all();

    shmem_alltoall32(dst, src, COUNT, 0, 0, pes, sync_words);
    for (int i = 0; i < pes * COUNT; i++) CHECK_EQ(dst[i], 100000 * (i / COUNT) + me * COUNT + i % COUNT);
    shmem_barrier_all();

    shmem_int_sum_to_all(dst, src, COUNT, 0, 0, pes, work, sync_words);
    for (int i = 0; i < COUNT; i++) CHECK_EQ(dst[i], 100000 * pes * (pes - 1) / 2 + pes * i);
    shmem_barrier_all();

    /* The root is the first of the PEs from 1 on. */
    if (me > 0) {
        shmem_broadcast32(dst, src, COUNT, 0, 1, 0, pes - 1, sync_words);
        for (int i = 0; i < COUNT && me > 1; i++) CHECK_EQ(dst[i], 100000 + i);
    }
    shmem_barrier_all();

    /* In place, among the even PEs. */
    if (me % 2 == 0) {
        shmem_int_max_to_all(src, src, COUNT, 0, 1, (pes + 1) / 2, work, sync_words);
        for (int i = 0; i < COUNT; i++) CHECK_EQ(src[i], 100000 * ((pes - 1) / 2 * 2) + i);
    }
    shmem_finalize();
    return 0;
}
