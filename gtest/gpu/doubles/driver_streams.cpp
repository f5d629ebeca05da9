// TEST DOUBLE of the CUDA driver's devices, streams and kernels. It simulates no real GPU's timing.
//
// Work is never done when it is submitted: a query does one step of it, and a thread does the rest a
// little later. CUDA_DOUBLE_DEVICES is the number of devices, by default 16.
#include "driver.h"
#include <atomic>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

struct CUgraph_st {
    std::vector<Step> steps;
};

struct CUstream_st {
    int device;
    std::mutex queue_mutex, run_mutex;
    std::deque<Step> waiting;
    std::atomic<unsigned long> submitted{0}, finished{0};
    CUgraph capture = nullptr;

    bool step() {
        std::unique_lock running(run_mutex, std::try_to_lock);
        if (!running || finished == submitted) return false;
        Step *next = (std::lock_guard(queue_mutex), &waiting.front());
        if (AsDevice as_device; !(*next)()) return false;
        std::lock_guard lock(queue_mutex);
        waiting.pop_front();
        return ++finished;
    }

    void wait_for(unsigned long target) {
        while (finished < target)
            if (!step()) std::this_thread::yield();
    }
};

struct CUevent_st {
    CUstream stream = nullptr;
    unsigned long position = 0;
};

struct CUfunc_st {
    void *kernel;
    void (*launch)(void *, const void *, unsigned, unsigned);
    size_t parameter_size;
};

namespace {
constexpr int MOST_DEVICES = 16, THREADS = 32, PROCESSORS = 4;

struct Driver {
    std::mutex mutex;
    int count = -1;
    CUctx_st contexts[MOST_DEVICES];
    // Streams are never freed, since events may outlive them.
    std::vector<CUstream> streams, destroyed;
    CUstream defaults[MOST_DEVICES];
    std::atomic<unsigned long> launches{0};
} &driver = *new Driver;

thread_local CUcontext stack[8];
thread_local int depth;

std::vector<CUstream> all_streams() { return std::lock_guard(driver.mutex), driver.streams; }

CUstream resolve(CUstream stream) { return (size_t)stream > 2 ? stream : driver.defaults[double_current_device()]; }

void pump() {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1)))
        for (CUstream stream : all_streams())
            while (stream->step()) {}
}
} // namespace

int double_current_device() { return stack[depth] ? stack[depth]->ordinal : -1; }

CUresult double_enqueue(CUstream handle, Step step) {
    NEED_CONTEXT;
    CUstream stream = resolve(handle);
    if (stream->device != double_current_device()) return CUDA_ERROR_INVALID_HANDLE;
    std::lock_guard lock(stream->queue_mutex);
    if (stream->capture) return stream->capture->steps.push_back(step), CUDA_SUCCESS;
    return stream->waiting.push_back(step), stream->submitted++, CUDA_SUCCESS;
}

void synchronise_device() {
    for (CUstream stream : all_streams())
        if (stream->device == double_current_device()) stream->wait_for(stream->submitted);
}

// How many kernels this process has launched.
extern "C" unsigned long double_launches() { return driver.launches; }

CUresult cuInit(unsigned) {
    std::lock_guard lock(driver.mutex);
    if (driver.count < 0) {
        const char *count = getenv("CUDA_DOUBLE_DEVICES");
        driver.count = count ? atoi(count) : MOST_DEVICES;
        for (int device = 0; device < driver.count; device++) {
            driver.contexts[device] = {device, false};
            driver.streams.push_back(driver.defaults[device] = new CUstream_st{device});
        }
        std::thread(pump).detach();
    }
    return driver.count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult, const char **text) { return *text = "an error of the test double", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = driver.count, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return (*device = ordinal) < driver.count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return *uuid = {{'d', char(device)}}, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    static const std::map<CUdevice_attribute, int> values = {{CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, PROCESSORS},
                                                             {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, THREADS},
                                                             {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                                                             {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0}};
    return *value = values.at(attribute), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return (*context = &driver.contexts[device])->is_active = true, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *flags = 0, *active = driver.contexts[device].is_active, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = stack[depth], CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return stack[depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return stack[++depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = stack[depth--], CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return (*device = double_current_device()) < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return synchronise_device(), CUDA_SUCCESS; }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned) {
    static std::atomic<bool> is_enabled[MOST_DEVICES][MOST_DEVICES];
    NEED_CONTEXT;
    if (peer == stack[depth]) return CUDA_ERROR_INVALID_VALUE;
    return is_enabled[stack[depth]->ordinal][peer->ordinal].exchange(true) ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned, int) {
    NEED_CONTEXT;
    std::lock_guard lock(driver.mutex);
    std::erase_if(driver.destroyed, [](CUstream old) { return old->finished == old->submitted && std::erase(driver.streams, old); });
    return driver.streams.push_back(*stream = new CUstream_st{double_current_device()}), CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
CUresult cuStreamDestroy(CUstream stream) { return std::lock_guard(driver.mutex), driver.destroyed.push_back(stream), CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    if ((size_t)stream <= 2) NEED_CONTEXT;
    return *context = &driver.contexts[resolve(stream)->device], CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) { return resolve(stream)->wait_for(resolve(stream)->submitted), CUDA_SUCCESS; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) { return stream->capture = new CUgraph_st, CUDA_SUCCESS; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return *graph = stream->capture, stream->capture = nullptr, CUDA_SUCCESS; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long) { return *ready = (CUgraphExec)graph, CUDA_SUCCESS; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    static thread_local CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_GLOBAL;
    return std::swap(*mode, own), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return *status = resolve(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
    for (Step &step : ((CUgraph)ready)->steps) double_enqueue(stream, step);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned) { return *event = new CUevent_st, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEED_CONTEXT;
    return *event = {resolve(stream), resolve(stream)->submitted}, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    if (event->stream->finished >= event->position) return CUDA_SUCCESS;
    return event->stream->step(), CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return double_enqueue(stream, [at = *event] { return at.stream->finished >= at.position; });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
    if (flags != CU_STREAM_WAIT_VALUE_GEQ || !is_reachable(word)) return CUDA_ERROR_INVALID_VALUE;
    return double_enqueue(stream, [=] { return int(*(std::atomic<unsigned> *)word - value) >= 0; });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned) {
    if (!is_reachable(word)) return CUDA_ERROR_INVALID_VALUE;
    return double_enqueue(stream, [=] { return *(std::atomic<unsigned> *)word = value, true; });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) {
    return double_enqueue(stream, [=] { return memcpy((void *)to, (void *)from, len), true; });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t len, CUstream stream) {
    return double_enqueue(stream, [=] { return memset((void *)to, byte, len), true; });
}

CUresult cuModuleLoadData(CUmodule *module, const void *path) {
    NEED_CONTEXT;
    synchronise_device();
    return (*module = (CUmodule)dlopen((const char *)path, RTLD_NOW)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    size_t size = ((size_t(*)())dlsym(module, "double_parameter_size"))();
    *function = new CUfunc_st{dlsym(module, name), (decltype(CUfunc_st::launch))dlsym(module, "double_launch"), size};
    return (*function)->kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned, CUstream stream, void **parameters, void **) {
    if (!blocks || !threads || threads > THREADS || function->parameter_size > 4096) return CUDA_ERROR_INVALID_VALUE;
    std::vector<char> parameter((char *)parameters[0], (char *)parameters[0] + function->parameter_size);
    driver.launches++;
    return double_enqueue(stream, [=] { return function->launch(function->kernel, parameter.data(), blocks, threads), true; });
}
