/* The ways to make a team, and to take everything down. Most scenarios need four ranks. */
#include "harness.h"

static void check_and_destroy(ucc_team_h team, const int *members, int size) {
    OK(ucc_team_create_test(team));
    check_members(team, members, size);
    OK(ucc_team_destroy(team));
}

static uint64_t rotated(uint64_t member, void *steps) { return (member + *(int *)steps) % ranks; }

static ucc_team_params_t over(ucc_oob_coll_t oob) {
    ucc_team_params_t params;
    memset(&params, 0xa5, sizeof params);
    params.mask = UCC_TEAM_PARAM_FIELD_OOB, params.oob = oob;
    return params;
}

SCENARIO(every_kind_of_map) {
    start(UCC_THREAD_SINGLE);
    check_world();
    ucc_ep_map_t backwards = {UCC_EP_MAP_STRIDED, 4, .strided = {3, -1}};
    check_and_destroy(make_team(mapped(backwards, 3 - rank)), (int[]){3, 2, 1, 0}, 4);
    ucc_ep_map_t alternate = {UCC_EP_MAP_STRIDED, 2, .strided = {rank % 2, 2}};
    check_and_destroy(make_team(mapped(alternate, rank / 2)), (int[]){rank % 2, rank % 2 + 2}, 2);
    ucc_ep_map_t alone = {UCC_EP_MAP_STRIDED, 1, .strided = {rank, 0}};
    check_and_destroy(make_team(mapped(alone, 0)), &rank, 1);

    uint32_t narrow[] = {1, 0, 3, 2};
    uint64_t wide[] = {1, 0, 3, 2};
    int steps = 1;
    ucc_team_h of_narrow = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {narrow, 4}}, rank ^ 1));
    ucc_team_h of_wide = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {wide, 8}}, rank ^ 1));
    ucc_team_h called = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_CB, 4, .cb = {rotated, &steps}}, (rank + 3) % 4));
    memset(narrow, 0, sizeof narrow), memset(wide, 0, sizeof wide), steps = 0;
    check_and_destroy(of_narrow, (int[]){1, 0, 3, 2}, 4);
    check_and_destroy(of_wide, (int[]){1, 0, 3, 2}, 4);
    check_and_destroy(called, (int[]){1, 2, 3, 0}, 4);
    stop();
}

SCENARIO(teams_over_an_oob) {
    start(UCC_THREAD_SINGLE);
    check_and_destroy(make_team(over(channel(1, 3 - rank, 4))), (int[]){3, 2, 1, 0}, 4);
    check_and_destroy(make_team(over(channel(2 + rank / 2, rank % 2, 2))), (int[]){rank & 2, rank | 1}, 2);
    check_and_destroy(make_team(over(channel(4, 0, 1))), &rank, 1);

    /* The others wait, so rank 0's team cannot be ready. */
    ucc_team_params_t params = over(channel(5, rank, 4));
    ucc_team_h team;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    if (rank == 0) {
        ucc_coll_args_t barrier = arguments(BARRIER);
        ucc_coll_req_h request;
        CHECK_EQ(ucc_team_create_test(team), UCC_INPROGRESS);
        REFUSED(ucc_collective_init(&barrier, &request, team), UCC_ERR_INVALID_PARAM, "not ready");
        REFUSED(ucc_team_destroy(team), UCC_ERR_INVALID_PARAM, "still being created");
    }
    meet();
    OK(await_team(team));
    check_and_destroy(team, (int[]){0, 1, 2, 3}, 4);
    stop();
}

/* Ranks 0 and 1 share a context's OOB, as in PyTorch's first group. The others' contexts have none. */
SCENARIO(teams_with_strangers) {
    ucc_oob_coll_t pair = channel(0, rank % 2, 2);
    context = make_context(lib = make_lib(NULL, UCC_THREAD_MULTIPLE), rank < 2 ? &pair : NULL);
    if (rank > 0) check_and_destroy(make_team(over(channel(1, rank - 1, 3))), (int[]){1, 2, 3}, 3);
    world = make_team(over(channel(2, rank, 4)));
    check_world();
    stop();
}

SCENARIO(teams_from_a_parent) {
    start(UCC_THREAD_SINGLE);
    ucc_team_h trio, twin, pair;
    OK(ucc_team_create_from_parent(rank, rank != 1, world, &trio));
    OK(ucc_team_create_from_parent(rank, rank != 1, world, &twin));
    OK(await_team(rank % 2 ? trio : twin));
    OK(await_team(rank % 2 ? twin : trio));
    if (rank == 1) {
        ucc_coll_args_t barrier = arguments(BARRIER);
        ucc_coll_req_h request;
        REFUSED(ucc_collective_init(&barrier, &request, trio), UCC_ERR_INVALID_PARAM, "not included");
        OK(ucc_team_destroy(trio));
        OK(ucc_team_destroy(twin));
    } else {
        /* Teams with the same members keep their calls apart. */
        int inputs[2] = {1, 10}, sums[2];
        ucc_coll_req_h requests[2];
        for (int step = 0; step < 2; step++) {
            int i = (step + rank) % 2;
            ucc_coll_args_t args = allreduce_of(&inputs[i], &sums[i], 1);
            OK(ucc_collective_init_and_post(&args, &requests[i], i ? twin : trio));
        }
        for (int i = 0; i < 2; i++) {
            OK(await(requests[i]));
            OK(ucc_collective_finalize(requests[i]));
            CHECK_EQ(sums[i], 3 * inputs[i]);
        }
        /* my_ep orders the members, and the child outlives its parent. */
        OK(ucc_team_create_from_parent(100 - rank, rank != 2, trio, &pair));
        OK(await_team(pair));
        check_and_destroy(trio, (int[]){0, 2, 3}, 3);
        OK(ucc_team_destroy(twin));
        if (rank != 2) check_members(pair, (int[]){3, 0}, 2);
        OK(ucc_team_destroy(pair));
    }
    check_world();
    stop();
}

SCENARIO(teardown_in_any_order) {
    static const char *orders[] = {"RTCL", "RTLC", "RCTL", "RCLT", "RLTC", "RLCT", "TRCL", "TCLR", "CTRL", "LCTR"};
    for (int i = 0; i < LENGTH(orders); i++) {
        start(UCC_THREAD_SINGLE);
        ucc_team_h forgotten = make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = ranks}, rank));
        ucc_coll_args_t barrier = arguments(BARRIER);
        ucc_coll_req_h request;
        OK(ucc_collective_init_and_post(&barrier, &request, world));
        OK(await(request));
        for (const char *step = orders[i]; *step; step++) {
            if (*step == 'R') OK(ucc_collective_finalize(request));
            if (*step == 'T') OK(ucc_team_destroy(world));
            if (*step == 'C') OK(ucc_context_destroy(context));
            if (*step == 'L') OK(ucc_finalize(lib));
        }
        context = NULL;

        /* A team of a dead context does not come to mean one of the next. */
        start(UCC_THREAD_SINGLE);
        REFUSED(ucc_collective_init(&barrier, &request, forgotten), UCC_ERR_INVALID_PARAM, "destroyed");
        OK(ucc_team_destroy(forgotten));
        check_world();
        stop();
    }
}

static void refused_team(ucc_team_params_t params, const char *text) {
    ucc_team_h team;
    REFUSED(ucc_team_create_post(&context, 1, &params, &team), UCC_ERR_INVALID_PARAM, text);
}

static ucc_status_t broken_allgather(void *mine, void *all, size_t size, void *info, void **request) {
    (void)mine, (void)all, (void)size, (void)info, (void)request;
    return UCC_ERR_IO_ERROR;
}

SCENARIO(invalid_teams) {
    start(UCC_THREAD_SINGLE);
    ucc_team_params_t full = mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = 4}, rank), params;
    ucc_team_h team;
    REFUSED(ucc_team_create_post(&context, 0, &full, &team), UCC_ERR_INVALID_PARAM, "num_contexts is 0");
    REFUSED(ucc_team_create_post(&context, 2, &full, &team), UCC_ERR_NOT_SUPPORTED, "num_contexts is 2");

    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = 1ul << 40}, rank), "the context has 4 ranks");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = 0}, 0), "team of 0 ranks");
    refused_team(mapped(full.ep_map, 4), "ep 4 is outside");
    refused_team(mapped(full.ep_map, rank ^ 1), "does not put this process");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {rank, 4}}, 0), "the context has 4 ranks");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {rank, 0}}, 0), "the same rank");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {NULL, 4}}, rank), "array.map is NULL");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {&full, 2}}, rank), "elem_size is 2");
    refused_team(mapped((ucc_ep_map_t){UCC_EP_MAP_CB, 4, .cb = {NULL, NULL}}, rank), "cb.cb is NULL");
    refused_team(mapped((ucc_ep_map_t){9, .ep_num = 4}, rank), "ep_map.type 9");

    params = full, params.mask |= UCC_TEAM_PARAM_FIELD_TEAM_SIZE, params.team_size = 3;
    refused_team(params, "team_size is 3, but ep_map.ep_num is 4");
    params.mask &= ~UCC_TEAM_PARAM_FIELD_EP_MAP, params.team_size = 4;
    refused_team(params, "needs an oob or an ep_map");
    params.mask &= ~UCC_TEAM_PARAM_FIELD_TEAM_SIZE;
    refused_team(params, "has no size");
    params = full, params.ep_range = UCC_COLLECTIVE_EP_RANGE_NONCONTIG;
    refused_team(params, "this rank is unknown");
    params = full, params.mask |= UCC_TEAM_PARAM_FIELD_OOB, params.oob = channel(1, rank ^ 1, 4);
    refused_team(params, "but oob.oob_ep is");
    refused_team(over(channel(1, 4, 4)), "oob.oob_ep is 4");
    params = over(channel(1, rank, 4)), params.oob.req_test = NULL;
    refused_team(params, "oob.req_test is NULL");

    params = over(channel(1, rank, 4)), params.oob.allgather = broken_allgather;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    REFUSED(await_team(team), UCC_ERR_NO_MESSAGE, "oob.allgather returned status -9");
    REFUSED(ucc_team_create_test(team), UCC_ERR_NO_MESSAGE, NULL);
    OK(ucc_team_destroy(team));

    check_and_destroy(make_team(full), (int[]){0, 1, 2, 3}, 4);
    stop();
}
