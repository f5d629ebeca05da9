// TEST DOUBLE of the CUDA driver: what its two halves share.
#pragma once
#include "double.h"

struct CUctx_st {
    int ordinal;
    bool is_active;
};

#define NEED_CONTEXT \
    if (double_current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT

// Waits for all work so far on the current device, as the real driver does in several calls.
void synchronise_device();

// While one lives, this thread may touch device memory.
struct AsDevice {
    AsDevice();
    ~AsDevice();
};

// Whether a kernel or a stream operation can reach this address.
bool is_reachable(CUdeviceptr address);
