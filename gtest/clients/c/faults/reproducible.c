/* The bits of float results: in rank order under UCC_REPRODUCIBLE, and whatever the thread's modes. */
#include "trial.h"

#include <fenv.h>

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

/* Rounds upwards, flushes subnormals and traps on overflow. On x86-64 `long double` also loses precision. */
static void spoil_modes(fenv_t *modes) {
#ifdef __x86_64__
    modes->__mxcsr = (modes->__mxcsr | 0xc040) & ~0x400;
    modes->__control_word = 0x087f;
#else
    modes->__fpcr |= 1 << 24 | 1 << 22;
#endif
}

SCENARIO(floating_point_modes_change_no_bits) {
    enum { COUNT = 30000 };
    static const struct { ucc_datatype_t datatype; int size; } types[] = {
        {UCC_DT_FLOAT16, 2}, {UCC_DT_BFLOAT16, 2}, {UCC_DT_FLOAT32, 4}, {UCC_DT_FLOAT64, 8}, {UCC_DT_FLOAT128, 16}};
    static const ucc_reduction_op_t ops[] = {UCC_OP_SUM, UCC_OP_PROD, UCC_OP_AVG, UCC_OP_MIN};
    static unsigned char src[16 * COUNT], dst[2][16 * COUNT];
    fenv_t usual, spoilt, after;
    uint64_t state = rank;
    start(UCC_THREAD_SINGLE);
    /* Half of the bytes are 0, which makes many subnormals. */
    for (size_t i = 0; i < sizeof src; i++) src[i] = draw(&state, 2) * draw(&state, 256);
    CHECK(fegetenv(&usual) == 0);
    spoilt = usual, spoil_modes(&spoilt);
    for (size_t trial = 0; trial < LENGTH(types) * LENGTH(ops) * 2; trial++) {
        int count = trial % 2 ? COUNT : 20, type = trial / 2 % LENGTH(types);
        for (int turn = 0; turn < 2; turn++) {
            ucc_coll_args_t args = allreduce_of((int *)src, (int *)dst[turn], count);
            args.src.info.datatype = args.dst.info.datatype = types[type].datatype, args.op = ops[trial / 2 / LENGTH(types)];
            CHECK(fesetenv(turn && rank != 0 ? &spoilt : &usual) == 0);
            run(args, world);
            CHECK(fegetenv(&after) == 0 && fesetenv(&usual) == 0);
            spoilt = after, spoil_modes(&spoilt);
            CHECK_EQ(memcmp(&spoilt, &after, sizeof after) == 0, turn && rank != 0);
            spoilt = usual, spoil_modes(&spoilt);
        }
        if (memcmp(dst[0], dst[1], count * types[type].size)) FAIL("the modes changed the result of trial %zu", trial);
    }
    stop();
}
