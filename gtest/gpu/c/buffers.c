/* Kinds of memory, and their lives, with ranks as processes. */
#include "describe.h"
#include "gpu.h"

SCENARIO(host_work_creates_no_context) {
    start(UCC_THREAD_SINGLE);
    for (int round = 0; round < 3; round++) check_world();
    stop();
    unsigned flags;
    int devices, is_active;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&devices));
    for (int device = 0; device < devices; device++) {
        CU(cuDevicePrimaryCtxGetState(device, &flags, &is_active));
        CHECK(!is_active);
    }
}

SCENARIO(every_collective) {
    start_on_gpu();
    for (int variant = 0; variant < 4 * KINDS; variant++) {
        enum kind kind = variant / 4;
        bool in_place = variant & 1, is_alltoall = kind == ALLTOALL || kind == ALLTOALLV;
        struct model model = {kind, rank, ranks, .root = 1, .count = variant & 2 ? 300007 : 5, .in_place = in_place};
        if (kind == BARRIER || kind == FANIN || kind == FANOUT) continue;
        model_allocate(&model);
        model_fill(&model, variant);
        struct model on_gpu = model;
        struct side *host[] = {&model.src, &model.dst}, *device[] = {&on_gpu.src, &on_gpu.dst};
        for (int side = 0; side < 2; side++) {
            device[side]->data = device_ints(host[side]->total + 1);
            if (host[side]->data) upload(device[side]->data, host[side]->data, host[side]->total);
        }
        bool is_rooted_split = kind == GATHER || kind == GATHERV || kind == SCATTER || kind == SCATTERV;
        struct form form = {in_place ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0, UCC_DT_INT32, OWN_BASE, UCC_MEMORY_TYPE_CUDA};
        struct arrays room[2];
        run_on_gpu(describe(&on_gpu, form, room),
                   runner_is("tl/cuda") ? !is_rooted_split : !(is_alltoall && in_place));
        for (int side = 0; side < 2; side++) {
            if (host[side]->data) download(host[side]->data, device[side]->data, host[side]->total);
            CU(cuMemFree((CUdeviceptr)device[side]->data));
        }
        model_check(&model, variant);
        model_free(&model);
    }
    stop();
}

/* The driver hands out the same addresses again, for other memory. */
SCENARIO(cuda_buffers_are_freed_and_their_addresses_reused) {
    start_on_gpu();
    int *kept = device_ints(1 << 20), *earlier[13] = {0}, repeats = 0;
    for (int round = 1; round <= 12; round++) {
        size_t count = (1 << 20) - 1000 * (round % 3);
        int *src = earlier[round] = device_ints(1 << 20);
        for (int before = 1; before < round; before++) repeats += src == earlier[before];
        fill_share(src + round % 3, count, round);
        run_on_gpu(allreduce_of(src + round % 3, kept, count), true);
        check_sum(kept, count, round);
        CU(cuMemFree((CUdeviceptr)src));
    }
    CHECK(repeats > 0);
    stop();
}

/* Rank 1 has each kind of memory in turn, and every call completes. */
SCENARIO(one_rank_has_other_memory) {
    enum { COUNT = 100000, BYTES = COUNT * sizeof(int) };
    start_on_gpu();
    CUdeviceptr pooled, managed;
    void *pinned;
    CU(cuMemAllocAsync(&pooled, BYTES, NULL));
    CU(cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    CU(cuMemHostAlloc(&pinned, BYTES, 0));
    CU(cuCtxSynchronize());
    int *plain = device_ints(COUNT), *dst = device_ints(COUNT);
    int *kinds[] = {malloc(BYTES), plain, (int *)pooled, (int *)managed, pinned, plain};
    for (int round = 0; round < LENGTH(kinds); round++) {
        int *src = rank == 1 ? kinds[round] : plain;
        bool suits = kinds[round] == plain || (runner_is("tl/nccl") && (round == 2 || round == 3));
        fill_share(src, COUNT, round);
        run_on_gpu(allreduce_of(src, dst, COUNT), suits);
        check_sum(dst, COUNT, round);
        fill(src, COUNT, rank, round);
        run_on_gpu(bcast_of(src, COUNT, 2), suits);
        check_filled(src, COUNT, 2, round);
    }
    stop();
}

SCENARIO(double_cuda_one_rank_cannot_map_its_peers) {
    if (rank == 0) setenv("CUDA_DOUBLE_NO_IPC", "y", 1);
    start_on_gpu();
    int *buffer = device_ints(5000);
    for (int round = 1; round <= 3; round++) {
        ucc_coll_args_t args = allreduce_of(buffer, buffer, 5000);
        args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
        fill_share(buffer, 5000, round);
        run_on_gpu(args, false);
        check_sum(buffer, 5000, round);
    }
    stop();
}

/* Where processes share a GPU, only rank 0 launches, and once for each call. */
SCENARIO(double_cuda_no_kernel_waits_for_another_process_on_its_gpu) {
    extern unsigned long double_launches(void) __attribute__((weak));
    setenv("ALL_ON_GPU_0", "y", 1);
    start_on_gpu();
    for (int round = 0; round < 3; round++) warm_up();
    CHECK_EQ(double_launches(), rank == 0 ? 3 : 0);
    stop();
}

/* Each rank could have a GPU of its own, so this shows only at the first call. */
SCENARIO(double_nccl_passes_on_when_ranks_turn_out_to_share_a_gpu) {
    setenv("ALL_ON_GPU_0", "y", 1);
    setenv("EXPECTED_RUNNER", "tl/cuda", 1);
    start_on_gpu();
    for (int round = 0; round < 3; round++) warm_up();
    stop();
}

SCENARIO(double_without_a_gpu_only_host_memory_is_served) {
    setenv("CUDA_DOUBLE_DEVICES", "0", 1);
    start(UCC_THREAD_SINGLE);
    check_world();
    int word;
    ucc_coll_req_h request;
    ucc_coll_args_t args = bcast_of(&word, 1, 0);
    args.src.info.mem_type = UCC_MEMORY_TYPE_CUDA;
    CHECK_EQ(ucc_collective_init(&args, &request, world), UCC_ERR_NOT_SUPPORTED);
    stop();
}

/* A rank without a GPU takes the device's TLs away from all, and the others stage. */
SCENARIO(double_one_rank_has_no_gpu) {
    if (rank == 2) setenv("CUDA_DOUBLE_DEVICES", "0", 1);
    rank == 2 ? start(UCC_THREAD_SINGLE) : start_on_gpu();
    int one = 1, sum = 0, *src = rank == 2 ? &one : device_ints(1), *dst = rank == 2 ? &sum : device_ints(1);
    if (rank != 2) upload(src, &one, 1);
    run_on_gpu(allreduce_of(src, dst, 1), false);
    if (rank != 2) download(&sum, dst, 1);
    CHECK_EQ(sum, ranks);
    stop();
}
