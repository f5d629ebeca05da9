/* Invalid arguments: each gives a status and a line that names it, and the team stays usable. */
#include <math.h>

#include "harness.h"

#define INVALID(call, text) REFUSED(call, UCC_ERR_INVALID_PARAM, text)

/* Applies `change` to the arguments `valid`. Only rank 0 makes the bad call, so a refusal that
 * counted as a call would put the team out of step. */
#define REFUSES(valid, change, status, text)                                          \
    do {                                                                              \
        ucc_coll_args_t args = valid;                                                 \
        ucc_coll_req_h request;                                                       \
        change;                                                                       \
        if (rank == 0) REFUSED(ucc_collective_init(&args, &request, world), status, text); \
        run(valid, world);                                                            \
    } while (0)
#define REJECTS(valid, change, text) REFUSES(valid, change, UCC_ERR_INVALID_PARAM, text)
#define DECLINES(valid, change, text) REFUSES(valid, change, UCC_ERR_NOT_SUPPORTED, text)

#define WITH_TYPE(type) (args.src.info.datatype = args.dst.info.datatype = (type))
#define WITH_FLAGS(bits) (args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = (bits))
#define WITH_SET(first, step, members)                                                           \
    (args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET, args.active_set.start = first, args.active_set.stride = step, \
     args.active_set.size = members)

static int src[64], dst[64];

SCENARIO(invalid_collectives) {
    start(UCC_THREAD_SINGLE);
    ucc_coll_args_t sum = allreduce_of(src, dst, 4), bcast = bcast_of(src, 4, 0);
    REJECTS(sum, args.coll_type = 0, "coll_type 0x0");
    REJECTS(sum, args.coll_type = 6, "coll_type 0x6");
    REJECTS(sum, args.coll_type = 1 << 16, "coll_type 0x10000");
    REJECTS(bcast, args.root = ranks, "bcast: root 2");
    REJECTS(bcast, args.root = 1ul << 32, "root 4294967296");
    REJECTS(sum, WITH_TYPE(UCC_PREDEFINED_DT(18)), "datatype 0x90");
    REJECTS(sum, WITH_TYPE(0x1001), "datatype 0x1001");
    REJECTS(sum, args.src.info.datatype = UCC_DT_FLOAT32, "one datatype");
    REJECTS(sum, args.op = UCC_OP_LAST, "op 13");
    REJECTS(sum, args.op = 256, "op 256");
    REJECTS(sum, args.dst.info.mem_type = 6, "mem_type of dst, 6");
    REJECTS(sum, args.src.info.buffer = NULL, "src buffer is NULL");
    REJECTS(sum, args.dst.info.buffer = NULL, "dst buffer is NULL");
    REJECTS(sum, args.dst.info.buffer = src + 1, "overlap");
    REJECTS(sum, args.src.info.count = 3, "counts disagree");
    REJECTS(sum, args.src.info.count = args.dst.info.count = 1ul << 62, "overflows");
    REJECTS(sum, (WITH_FLAGS(UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = -1), "timeout is -1");
    REJECTS(sum, (WITH_FLAGS(UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = NAN), "timeout is NaN");
    REJECTS(bcast, WITH_SET(0, 2, 2), "active set");

    DECLINES(sum, args.op = UCC_OP_MAXLOC, "maxloc");
    DECLINES(sum, args.op = UCC_OP_MAXLOC, NULL);
    DECLINES(sum, args.op = UCC_OP_MINLOC, "minloc");
    DECLINES(sum, args.op = -1, "operation has no counterpart");
    DECLINES(sum, WITH_TYPE(-1), "datatype has no counterpart");
    DECLINES(sum, (WITH_TYPE(UCC_DT_FLOAT32), args.op = UCC_OP_BXOR), "bxor is not defined on datatype float32");
    DECLINES(sum, args.dst.info.mem_type = UCC_MEMORY_TYPE_ROCM, "memory type rocm");
    DECLINES(sum, WITH_SET(0, 1, 2), "only with bcast");

    uint32_t counts[] = {1, 1}, displacements[] = {0, 1};
    uint64_t huge[] = {1, UINT64_MAX};
    ucc_coll_args_t exchange = arguments(ALLTOALLV);
    exchange.src.info_v = exchange.dst.info_v =
        (ucc_coll_buffer_info_v_t){src, (void *)counts, (void *)displacements, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    exchange.dst.info_v.buffer = dst;
    REJECTS(exchange, args.src.info_v.counts = NULL, "src.info_v.counts is NULL");
    REJECTS(exchange, args.dst.info_v.displacements = NULL, "dst.info_v.displacements is NULL");
    REJECTS(exchange, args.dst.info_v.counts = (void *)((char *)counts + 1), "not aligned");
    REJECTS(exchange, args.dst.info_v.buffer = NULL, "dst buffer is NULL");
    REJECTS(exchange, (WITH_FLAGS(UCC_COLL_ARGS_FLAG_COUNT_64BIT), args.dst.info_v.counts = huge), "block 1 of dst overflows");
    DECLINES(exchange, WITH_FLAGS(UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS), "MEM_MAPPED_BUFFERS");
    check_world();
    stop();
}

static ucc_status_t fail_to_reduce(const ucc_reduce_cb_params_t *params) {
    (void)params;
    return UCC_ERR_IO_ERROR;
}

SCENARIO(unusable_generic_datatypes) {
    start(UCC_THREAD_SINGLE);
    ucc_coll_args_t sum = allreduce_of(src, dst, 4);
    ucc_generic_dt_ops_t ops = {.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS};
    ucc_datatype_t type;
    OK(ucc_dt_create_generic(&ops, NULL, &type));
    DECLINES(sum, WITH_TYPE(type), "not contiguous");
    ucc_dt_destroy(type);
    REJECTS(sum, WITH_TYPE(type), "nor a live generic type");

    ops.flags = UCC_GENERIC_DT_OPS_FLAG_CONTIG;
    INVALID(ucc_dt_create_generic(&ops, NULL, &type), "contig_size is 0");
    ops.contig_size = 4;
    OK(ucc_dt_create_generic(&ops, NULL, &type));
    DECLINES(sum, WITH_TYPE(type), "no reduce callback");
    ucc_dt_destroy(type);

    ops.flags |= UCC_GENERIC_DT_OPS_FLAG_REDUCE;
    INVALID(ucc_dt_create_generic(&ops, NULL, &type), "reduce.cb is NULL");
    ops.reduce.cb = fail_to_reduce;
    OK(ucc_dt_create_generic(&ops, NULL, &type));
    ucc_coll_args_t args = sum;
    ucc_coll_req_h request;
    WITH_TYPE(type);
    OK(ucc_collective_init_and_post(&args, &request, world));
    CHECK(await(request) < 0);
    OK(ucc_collective_finalize(request));
    ucc_dt_destroy(type);
    meet();
    stop();
}

SCENARIO(null_arguments) {
    ucc_lib_config_h lib_config;
    ucc_context_config_h config;
    INVALID(ucc_lib_config_read(NULL, NULL, NULL), "ucc_lib_config_read: config is NULL");
    start(UCC_THREAD_SINGLE);
    OK(ucc_lib_config_read(NULL, NULL, &lib_config));
    OK(ucc_context_config_read(lib, NULL, &config));
    ucc_lib_params_t lib_params = {0};
    ucc_context_params_t context_params = {0};
    ucc_team_params_t team_params = {0};
    ucc_coll_args_t barrier = arguments(BARRIER);
    ucc_coll_req_h request;
    ucc_ee_h ee;

    INVALID(ucc_lib_config_modify(lib_config, "CLS", NULL), "value is NULL");
    INVALID(ucc_init(NULL, lib_config, &lib), "params is NULL");
    INVALID(ucc_init(&lib_params, NULL, &lib), "config is NULL");
    INVALID(ucc_init(&lib_params, lib_config, NULL), "lib is NULL");
    INVALID(ucc_lib_get_attr(lib, NULL), "attr is NULL");
    INVALID(ucc_finalize(NULL), "library is NULL");
    INVALID(ucc_context_config_read(NULL, NULL, &config), "library is NULL");
    INVALID(ucc_context_config_modify(config, NULL, NULL, ""), "name is NULL");
    INVALID(ucc_context_create(NULL, &context_params, config, &context), "library is NULL");
    INVALID(ucc_context_create(lib, NULL, config, &context), "params is NULL");
    INVALID(ucc_context_create(lib, &context_params, config, NULL), "context is NULL");
    INVALID(ucc_context_progress(NULL), "context is NULL");
    INVALID(ucc_context_get_attr(context, NULL), "attr is NULL");
    INVALID(ucc_context_destroy(NULL), "context is NULL");
    INVALID(ucc_team_create_post(NULL, 1, &team_params, &world), "contexts is NULL");
    INVALID(ucc_team_create_post(&(ucc_context_h){NULL}, 1, &team_params, &world), "context is NULL");
    INVALID(ucc_team_create_post(&context, 1, NULL, &world), "params is NULL");
    INVALID(ucc_team_create_from_parent(0, 1, NULL, &world), "parent team is NULL");
    INVALID(ucc_team_create_test(NULL), "team is NULL");
    INVALID(ucc_team_get_attr(world, NULL), "attr is NULL");
    INVALID(ucc_team_destroy(NULL), "team is NULL");
    INVALID(ucc_collective_init(NULL, &request, world), "args is NULL");
    INVALID(ucc_collective_init(&barrier, NULL, world), "request is NULL");
    INVALID(ucc_collective_init_and_post(&barrier, &request, NULL), "team is NULL");
    INVALID(ucc_collective_post(NULL), "request is NULL");
    INVALID(ucc_collective_finalize(NULL), "request is NULL");
    INVALID(ucc_collective_triggered_post(NULL, NULL), "engine is NULL");
    INVALID(ucc_ee_create(world, NULL, &ee), "params is NULL");
    INVALID(ucc_ee_get_event(NULL, NULL), "engine is NULL");
    INVALID(ucc_ee_ack_event(NULL, NULL), "event is NULL");
    INVALID(ucc_ee_set_event(NULL, NULL), "engine is NULL");
    INVALID(ucc_ee_wait(NULL, NULL), "engine is NULL");
    INVALID(ucc_ee_destroy(NULL), "engine is NULL");
    INVALID(ucc_dt_create_generic(NULL, NULL, NULL), "ops is NULL");
    INVALID(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, NULL, NULL, NULL), "memh is NULL");
    INVALID(ucc_mem_unmap(NULL), "memh is NULL");
    ucc_lib_config_release(NULL);
    ucc_context_config_release(NULL);

    ucc_lib_config_release(lib_config);
    ucc_context_config_release(config);
    check_world();
    stop();
}
