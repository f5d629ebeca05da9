// TEST DOUBLE. Lets CUDA C compile for the host. Blocks run one after another, and the threads of a
// block take turns, as fibers if the kernel has barriers. It models no real GPU's memory ordering.
#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <sched.h>
#include <ucontext.h>
#include <vector>

#define __device__
#define __global__ __attribute__((visibility("default")))
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {
enum State { READY, AT_BARRIER, DONE };
constexpr size_t STACK = 64 << 10;

struct Fiber {
    ucontext_t context;
    State state;
    std::unique_ptr<char[]> stack{new char[STACK]};
};

static thread_local std::vector<Fiber> all;
static thread_local ucontext_t scheduler;
static thread_local void (*body)(const void *);
static thread_local const void *argument;
static thread_local bool votes, verdict;

static void yield(State state) {
    all[threadIdx.x].state = state;
    swapcontext(&all[threadIdx.x].context, &scheduler);
}

static void start(unsigned thread) {
    Fiber &fiber = all[thread];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, STACK};
    makecontext(&fiber.context, [] { body(argument), yield(DONE); }, 0);
    threadIdx.x = thread;
    swapcontext(&scheduler, &fiber.context);
}

static void run_block() {
    all.resize(blockDim.x);
    votes = true;
    start(0);
    if (all[0].state == DONE) {
        for (threadIdx.x = 1; threadIdx.x < blockDim.x; threadIdx.x++) body(argument);
        return;
    }
    for (unsigned thread = 1; thread < blockDim.x; thread++) start(thread);
    for (;;) {
        unsigned count[3] = {};
        for (Fiber &fiber : all) count[fiber.state]++;
        if (count[DONE] == blockDim.x) return;
        if (count[READY]) {
            sched_yield();
        } else {
            if (count[DONE]) __builtin_trap(); // some threads skipped a barrier
            verdict = votes, votes = true;
            for (Fiber &fiber : all) fiber.state = READY;
        }
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
            if (all[threadIdx.x].state == READY) swapcontext(&scheduler, &all[threadIdx.x].context);
    }
}

template <class Parameter> void launch(void *kernel, const void *parameter, unsigned blocks, unsigned threads) {
    static thread_local void (*function)(Parameter);
    function = reinterpret_cast<void (*)(Parameter)>(kernel);
    body = [](const void *parameter) { function(*static_cast<const Parameter *>(parameter)); };
    argument = parameter, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block();
}
} // namespace fibers

static int __syncthreads_and(int vote) {
    fibers::votes &= vote != 0;
    fibers::yield(fibers::AT_BARRIER);
    return fibers::verdict;
}

static void __syncthreads() { __syncthreads_and(1); }
static void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// A clock of 2 GHz. A thread that reads it is spinning, so the others get a turn.
static long long clock64() {
    fibers::yield(fibers::READY);
    return 2 * std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

static float half_to_float(unsigned short bits) {
    _Float16 half;
    memcpy(&half, &bits, 2);
    return half;
}

static unsigned short float_to_half(float value) {
    _Float16 half = value;
    unsigned short bits;
    memcpy(&bits, &half, 2);
    return bits;
}
