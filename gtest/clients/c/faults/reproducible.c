/* UCC_REPRODUCIBLE: every float sum has the bits of a sum in rank order. */
#include "trial.h"

/* Magnitudes differ so widely that any other order of addition shows. */
static float term(int of_rank, int index) {
    uint64_t state = index * MAX_RANKS + of_rank;
    float digits = draw(&state, 1 << 24) - (1 << 23);
    return digits / (1 << draw(&state, 12));
}

static void check_sums(enum kind kind, int count, int offset) {
    float *room = calloc(2 * (count + offset), sizeof(float)), *src = room + offset, *dst = src + count + offset;
    int root = ranks - 1, share = kind == REDUCE_SCATTER ? count / ranks : count, reordered = 0;
    for (int i = 0; i < count; i++) src[i] = term(rank, i);
    ucc_coll_args_t args = arguments(kind);
    args.src.info = ints(src, count), args.dst.info = ints(dst, share), args.root = root;
    args.src.info.datatype = args.dst.info.datatype = UCC_DT_FLOAT32;
    run(args, world);
    for (int i = 0; i < share && (kind != REDUCE || rank == root); i++) {
        int index = i + (kind == REDUCE_SCATTER ? rank * share : 0);
        float sum = 0, backwards = 0;
        for (int other = 0; other < ranks; other++) sum += term(other, index), backwards += term(root - other, index);
        if (dst[i] != sum) FAIL("element %d of %d is %a, not %a", index, count, dst[i], sum);
        reordered += sum != backwards;
        CHECK(i < 100 || reordered > 0);
    }
    free(room);
}

SCENARIO(reproducible_sums_have_the_same_bits) {
    setenv("UCC_REPRODUCIBLE", "y", 1);
    start(UCC_THREAD_SINGLE);
    for (int share = 1, offset = 0; share < LARGE; share *= 41, offset++) {
        check_sums(ALLREDUCE, share * ranks, offset);
        check_sums(REDUCE, share * ranks, offset);
        check_sums(REDUCE_SCATTER, share * ranks, offset);
    }
    stop();
}
