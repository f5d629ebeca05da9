/* Versions, attributes, settings and memory handles. */
#define _GNU_SOURCE
#include <limits.h>

#include "harness.h"

SCENARIO(versions_and_statuses) {
    unsigned major, minor, release;
    ucc_get_version(&major, &minor, &release);
    CHECK(major == 1 && minor == 8 && release == 0);
    CHECK(strcmp(ucc_get_version_string(), UCC_VERSION_STRING) == 0);
    CHECK(strcmp(tutti_get_version_string(), TUTTI_VERSION) == 0);
    for (int status = UCC_ERR_IO_ERROR; status <= UCC_OPERATION_INITIALIZED; status++)
        CHECK(!strstr(ucc_status_string(status), "Unknown"));
    CHECK(strstr(ucc_status_string(INT_MIN), "-2147483648"));

    ucc_lib_config_h config;
    OK(ucc_lib_config_read(NULL, NULL, &config));
    REFUSED(ucc_init_version(1, 99, &(ucc_lib_params_t){0}, config, &lib), UCC_OK, "built for UCC 1.99");
    OK(ucc_finalize(lib));
    ucc_lib_params_t params = {UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = 3};
    REFUSED(ucc_init(&params, config, &lib), UCC_ERR_INVALID_PARAM, "thread_mode 3");
    ucc_lib_config_release(config);
}

SCENARIO(attributes) {
    for (ucc_thread_mode_t mode = UCC_THREAD_SINGLE; mode <= UCC_THREAD_MULTIPLE; mode++) {
        ucc_lib_attr_t attr = {.mask = UCC_LIB_ATTR_FIELD_THREAD_MODE | UCC_LIB_ATTR_FIELD_COLL_TYPES};
        OK(ucc_lib_get_attr(lib = make_lib(NULL, mode), &attr));
        CHECK(attr.thread_mode == mode && attr.coll_types == 0xffff);
        OK(ucc_finalize(lib));
    }
    start(UCC_THREAD_SINGLE);
    REFUSED(ucc_lib_get_attr(lib, &(ucc_lib_attr_t){.mask = UCC_LIB_ATTR_FIELD_SYNC_TYPE}), UCC_ERR_NOT_SUPPORTED,
            "only attributes");
    REFUSED(ucc_team_get_attr(world, &(ucc_team_attr_t){.mask = UCC_TEAM_ATTR_FIELD_EPS}), UCC_ERR_NOT_IMPLEMENTED,
            "only attributes");
    ucc_context_h other = make_context(lib, NULL);
    ucc_context_attr_t mine = {.mask = ~0ul}, others = mine;
    OK(ucc_context_get_attr(context, &mine));
    OK(ucc_context_get_attr(other, &others));
    CHECK(mine.global_work_buffer_size > 0 && memcmp(mine.ctx_addr, others.ctx_addr, mine.ctx_addr_len) != 0);
    OK(ucc_context_destroy(other));
    stop();
}

SCENARIO(settings) {
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucc_lib_config_h lib_config;
    ucc_context_config_h config;
    REFUSED(ucc_lib_config_read(NULL, "ucc.conf", &lib_config), UCC_ERR_NOT_IMPLEMENTED, "UCC_CONFIG_FILE");

    /* The client's choice of CLs outranks the environment's, in its contexts too. */
    setenv("APP_UCC_CLS", "^basic,hier", 1);
    OK(ucc_lib_config_read("APP", NULL, &lib_config));
    CHECK_EQ(ucc_init(&(ucc_lib_params_t){0}, lib_config, &lib), UCC_ERR_NOT_FOUND);
    REFUSED(ucc_lib_config_modify(lib_config, "TLS", "all"), UCC_ERR_NOT_FOUND, "TLS");
    OK(ucc_lib_config_modify(lib_config, "CLS", "basic"));
    ucc_lib_config_print(lib_config, stream, "Mine", UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_HEADER);
    OK(ucc_init(&(ucc_lib_params_t){0}, lib_config, &lib));
    ucc_lib_config_release(lib_config);

    setenv("APP_UCC_CL_BASIC_MIN_TEAM_SIZE", "1", 1);
    OK(ucc_context_config_read(lib, NULL, &config));
    OK(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_EPS", "2"));
    OK(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_PPN", "2"));
    OK(ucc_context_config_modify(config, NULL, "NODE_LOCAL_ID", "0"));
    OK(ucc_context_config_modify(config, "tl/shm", "TUNE", "bcast:77"));
    REFUSED(ucc_context_config_modify(config, "tl/absent", "TUNE", "0"), UCC_ERR_NOT_FOUND, "tl/absent");
    REFUSED(ucc_context_config_modify(config, "shm", "TUNE", "0"), UCC_ERR_INVALID_PARAM, "such as");
    ucc_context_config_print(config, stream, "Hidden", UCC_CONFIG_PRINT_CONFIG);
    ucc_context_config_release(config);
    fclose(stream);
    CHECK(strstr(text, "# Mine\n") && strstr(text, "APP_UCC_CLS=basic\n") && !strstr(text, "Hidden"));
    CHECK(strstr(text, "APP_UCC_CL_BASIC_MIN_TEAM_SIZE=1\n") && strstr(text, "APP_UCC_TL_SHM_TUNE=bcast:77\n"));

    ucc_oob_coll_t oob = channel(0, rank, ranks);
    context = make_context(lib, &oob);
    world = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
    check_world();
    stop();
}

SCENARIO(memory_handles) {
    start(UCC_THREAD_SINGLE);
    int one = 1, sum = 0;
    ucc_mem_map_params_t params = {&(ucc_mem_map_t){&sum, sizeof sum}, 1};
    ucc_mem_map_mem_h exported, imported;
    size_t size;
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &size, &exported));

    /* Every rank imports a copy of rank 0's handle. */
    ucc_coll_args_t args = bcast_of(imported = memcpy(malloc(size), exported, size), size, 0);
    args.src.info.datatype = UCC_DT_UINT8;
    run(args, world);
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &size, &imported));
    CHECK_EQ(size, 0);

    args = allreduce_of(&one, &sum, 1);
    args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH, args.dst_memh.local_memh = exported;
    run(args, world);
    CHECK_EQ(sum, ranks);
    OK(ucc_mem_unmap(&exported));
    OK(ucc_mem_unmap(&imported));
    CHECK(!exported && !imported);

    imported = (char[64]){0};
    REFUSED(ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &size, &imported), UCC_ERR_INVALID_PARAM,
            "not a handle");
    REFUSED(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT_OFFLOAD, &params, &size, &exported), UCC_ERR_NOT_SUPPORTED,
            "DPU");
    params.n_segments = 2;
    REFUSED(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &size, &exported), UCC_ERR_INVALID_PARAM,
            "n_segments is 2");
    stop();
}
