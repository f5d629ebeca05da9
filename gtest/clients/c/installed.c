/* A whole client on one rank, in the common ground of C and C++, to build against an installed tree. */
#include <tutti.h>

#define TRY(call) if ((call) != UCC_OK) return 1

int main(void) {
    static ucc_lib_params_t lib_params;
    static ucc_context_params_t context_params;
    static ucc_team_params_t team_params;
    static ucc_coll_args_t args;
    ucc_lib_config_h lib_config;
    ucc_context_config_h context_config;
    ucc_lib_h lib;
    ucc_context_h context;
    ucc_team_h team;
    ucc_coll_req_h request;
    ucc_status_t status;
    int input = 42, sum = 0;

    TRY(ucc_lib_config_read(NULL, NULL, &lib_config));
    TRY(ucc_init(&lib_params, lib_config, &lib));
    ucc_lib_config_release(lib_config);
    TRY(ucc_context_config_read(lib, NULL, &context_config));
    TRY(ucc_context_create(lib, &context_params, context_config, &context));
    ucc_context_config_release(context_config);

    team_params.mask = UCC_TEAM_PARAM_FIELD_OOB;
    team_params.oob.n_oob_eps = 1;
    TRY(ucc_team_create_post(&context, 1, &team_params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) {}
    TRY(status);

    args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
    args.op = UCC_OP_SUM;
    args.src.info.buffer = &input;
    args.dst.info.buffer = &sum;
    args.src.info.count = args.dst.info.count = 1;
    args.src.info.datatype = args.dst.info.datatype = UCC_DT_INT32;
    TRY(ucc_collective_init_and_post(&args, &request, team));
    while ((status = ucc_collective_test(request)) == UCC_INPROGRESS) ucc_context_progress(context);
    TRY(status);
    TRY(ucc_collective_finalize(request));
    printf("Tutti %s: %d\n", tutti_get_version_string(), sum);

    TRY(ucc_team_destroy(team));
    TRY(ucc_context_destroy(context));
    TRY(ucc_finalize(lib));
    return 0;
}
