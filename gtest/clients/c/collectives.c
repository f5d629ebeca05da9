/* Every collective, in every form that its arguments can take. */
#define _GNU_SOURCE
#include <complex.h>
#include <pthread.h>
#include <sys/mman.h>

#include "describe.h"

/* The arguments are an old client's, which end at a page that faults. They and the arrays are gone before post. */
static ucc_coll_req_h init(const struct model *m, struct form form, ucc_team_h team) {
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    ucc_coll_args_t args = describe(m, form, (struct arrays *)pages);
    ucc_coll_req_h request;
    OK(ucc_collective_init(memcpy(pages + page - OLD_ARGS_BYTES, &args, OLD_ARGS_BYTES), &request, team));
    CHECK_EQ(ucc_collective_test(request), UCC_OPERATION_INITIALIZED);
    munmap(pages, 2 * page);
    return request;
}

/* Runs all 16 at once. Odd ranks post them in the opposite order. */
static void run_all(ucc_team_h team, struct form form, int count, int width) {
    struct model models[KINDS];
    ucc_coll_req_h requests[KINDS];
    for (int kind = 0; kind < KINDS; kind++) {
        models[kind] = (struct model){kind, rank, ranks, .root = (kind + count) % ranks, .count = count,
                                      .width = width, .in_place = form.flags & UCC_COLL_ARGS_FLAG_IN_PLACE};
        model_allocate(&models[kind]);
        requests[kind] = init(&models[kind], form, team);
    }
    for (int round = 0; round < (form.flags & UCC_COLL_ARGS_FLAG_PERSISTENT ? 3 : 1); round++) {
        for (int step = 0; step < KINDS; step++) {
            int kind = rank % 2 ? KINDS - 1 - step : step;
            model_fill(&models[kind], round);
            OK(ucc_collective_post(requests[kind]));
        }
        for (int kind = 0; kind < KINDS; kind++) {
            OK(await(requests[kind]));
            model_check(&models[kind], round);
        }
    }
    for (int kind = 0; kind < KINDS; kind++) {
        OK(ucc_collective_finalize(requests[kind]));
        model_free(&models[kind]);
    }
}

static void run_all_sizes(struct form form, int width) {
    for (int in_place = 0; in_place < 2; in_place++, form.flags |= UCC_COLL_ARGS_FLAG_IN_PLACE) {
        int counts[] = {0, 1, 301, 40001};
        for (int i = 0; i < LENGTH(counts); i++) run_all(world, form, counts[i], width);
    }
}

SCENARIO(every_collective) {
    start(UCC_THREAD_SINGLE);
    run_all_sizes((struct form){.datatype = UCC_DT_INT32}, 1);
    run_all(world, (struct form){UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY, .datatype = UCC_DT_INT32}, 3, 1);
    stop();
}

SCENARIO(persistent_requests) {
    start(UCC_THREAD_FUNNELED);
    run_all_sizes((struct form){UCC_COLL_ARGS_FLAG_PERSISTENT, .datatype = UCC_DT_INT32}, 1);
    stop();
}

SCENARIO(array_widths_and_bases) {
    struct form forms[] = {
        {WIDE_COUNTS, UCC_DT_INT32, OWN_BASE},
        {WIDE_DISPLACEMENTS, UCC_DT_INT32, BASE_AT_END},
        {WIDE_COUNTS | WIDE_DISPLACEMENTS, UCC_DT_INT32, NULL_BASE},
        {WIDE_DISPLACEMENTS | UCC_COLL_ARGS_FLAG_IN_PLACE, UCC_DT_INT32, NULL_BASE},
    };
    start(UCC_THREAD_MULTIPLE);
    for (int i = 0; i < LENGTH(forms); i++) run_all(world, forms[i], 50, 1);
    stop();
}

SCENARIO(narrow_displacements_are_unsigned) {
    start(UCC_THREAD_SINGLE);
    char mine = 'a' + rank, all[MAX_RANKS] = "";
    uint32_t counts[MAX_RANKS], displacements[MAX_RANKS], far = 3u << 30;
    for (int i = 0; i < ranks; i++) counts[i] = 1, displacements[i] = far + i;
    ucc_coll_args_t args = arguments(ALLGATHERV);
    args.src.info = (ucc_coll_buffer_info_t){&mine, 1, UCC_DT_INT8, UCC_MEMORY_TYPE_HOST};
    args.dst.info_v = (ucc_coll_buffer_info_v_t){(void *)((uintptr_t)all - far), (void *)counts,
                                                 (void *)displacements, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    run(args, world);
    CHECK(memcmp(all, "abcdefgh", ranks) == 0);
    stop();
}

static int reduce_context;

static ucc_status_t add_triples(const ucc_reduce_cb_params_t *params) {
    CHECK(params->cb_ctx == &reduce_context);
    for (size_t i = 0; i < 3 * params->count; i++) {
        int sum = ((int *)params->src1)[i];
        for (size_t j = 0; j < params->n_vectors; j++) sum += ((int *)((char *)params->src2 + j * params->stride))[i];
        ((int *)params->dst)[i] = sum;
    }
    return UCC_OK;
}

SCENARIO(generic_datatypes) {
    start(UCC_THREAD_SINGLE);
    ucc_generic_dt_ops_t ops = {.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS,
                                .flags = UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE,
                                .contig_size = 3 * sizeof(int),
                                .reduce = {add_triples, &reduce_context}};
    ucc_datatype_t triple;
    OK(ucc_dt_create_generic(&ops, NULL, &triple));
    memset(&ops, 0, sizeof ops);
    CHECK_EQ(triple & UCC_DATATYPE_CLASS_MASK, UCC_DATATYPE_GENERIC);
    run_all_sizes((struct form){.datatype = triple}, 3);
    ucc_dt_destroy(triple);
    ucc_dt_destroy(UCC_DT_INT32);
    check_world();
    stop();
}

/* Compares an allreduce with what the C compiler makes of the same type and operation. */
#define REDUCES(type, ucc_type, ucc_op, input, combine, finish)                                 \
    do {                                                                                        \
        type inputs[MAX_RANKS], result;                                                         \
        for (int r = 0; r < ranks; r++) inputs[r] = (input);                                    \
        type a = inputs[0];                                                                     \
        for (int r = 1; r < ranks; r++) {                                                       \
            type b = inputs[r];                                                                 \
            a = (combine);                                                                      \
        }                                                                                       \
        ucc_coll_args_t args = arguments(ALLREDUCE);                                            \
        args.src.info = (ucc_coll_buffer_info_t){&inputs[rank], 1, ucc_type, UCC_MEMORY_TYPE_HOST}; \
        args.dst.info = (ucc_coll_buffer_info_t){&result, 1, ucc_type, UCC_MEMORY_TYPE_HOST};   \
        args.op = ucc_op;                                                                       \
        run(args, world);                                                                       \
        CHECK(result == (type)(finish));                                                        \
    } while (0)

#define INTEGER(type, ucc_type)                                                       \
    REDUCES(type, ucc_type, UCC_OP_MAX, 1 - r, a > b ? a : b, a);                     \
    REDUCES(type, ucc_type, UCC_OP_SUM, (type)(r + 1) << (8 * sizeof(type) - 5), a + b, a)

SCENARIO(constants_name_their_types_and_operations) {
    start(UCC_THREAD_SINGLE);
    INTEGER(int8_t, UCC_DT_INT8);
    INTEGER(uint8_t, UCC_DT_UINT8);
    INTEGER(int16_t, UCC_DT_INT16);
    INTEGER(uint16_t, UCC_DT_UINT16);
    INTEGER(int32_t, UCC_DT_INT32);
    INTEGER(uint32_t, UCC_DT_UINT32);
    INTEGER(int64_t, UCC_DT_INT64);
    INTEGER(uint64_t, UCC_DT_UINT64);
    INTEGER(__int128, UCC_DT_INT128);
    INTEGER(unsigned __int128, UCC_DT_UINT128);
    /* Three ranks add 1.0 each, in bits. */
    REDUCES(uint16_t, UCC_DT_FLOAT16, UCC_OP_SUM, 0x3c00, a | b, 0x4200);
    REDUCES(uint16_t, UCC_DT_BFLOAT16, UCC_OP_SUM, 0x3f80, a | b, 0x4040);
    REDUCES(float, UCC_DT_FLOAT32, UCC_OP_PROD, r + 1.5, a * b, a);
    REDUCES(double, UCC_DT_FLOAT64, UCC_OP_AVG, r * r, a + b, a / ranks);
    REDUCES(long double, UCC_DT_FLOAT128, UCC_OP_SUM, r + 0x1p-58L, a + b, a);
    REDUCES(float complex, UCC_DT_FLOAT32_COMPLEX, UCC_OP_PROD, r + 2 * I, a * b, a);
    REDUCES(double complex, UCC_DT_FLOAT64_COMPLEX, UCC_OP_PROD, r + 2 * I, a * b, a);
    REDUCES(long double complex, UCC_DT_FLOAT128_COMPLEX, UCC_OP_PROD, r + 2 * I, a * b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_MIN, 7 - r, a < b ? a : b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_LAND, 2 << r, a && b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_LOR, 2 * r, a || b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_LXOR, 2 * r, !a != !b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_BAND, 12 + r, a & b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_BOR, 9 + 4 * r, a | b, a);
    REDUCES(int, UCC_DT_INT32, UCC_OP_BXOR, 9 + 4 * r, a ^ b, a);
    stop();
}

static void *run_own_teams(void *number) {
    for (int turn = 0; turn < 4; turn++) {
        ucc_team_params_t params = mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank);
        params.mask |= UCC_TEAM_PARAM_FIELD_ID, params.id = (uintptr_t)number;
        ucc_team_h team = make_team(params);
        run_all(team, (struct form){.datatype = UCC_DT_INT32}, 1 + 3000 * turn + (uintptr_t)number, 1);
        OK(ucc_team_destroy(team));
    }
    return NULL;
}

SCENARIO(threads_share_a_context) {
    pthread_t threads[3];
    start(UCC_THREAD_MULTIPLE);
    for (int i = 0; i < LENGTH(threads); i++) CHECK(!pthread_create(&threads[i], NULL, run_own_teams, (void *)(uintptr_t)i));
    for (int i = 0; i < LENGTH(threads); i++) CHECK(!pthread_join(threads[i], NULL));
    stop();
}
