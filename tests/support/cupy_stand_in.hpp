// CUDA's launch, thread numbers and atomics on the CPU. The kernels' source follows this text.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#define __global__

using Word = unsigned long long;

struct Dimension {
    unsigned x;
};
static thread_local Dimension blockIdx, blockDim, threadIdx;

static Word atomicAdd(Word* at, Word value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }

static Word atomicCAS(Word* at, Word expected, Word value) {
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

static Word atomicMax(Word* at, Word value) {
    Word seen = 0;
    for (Word now; seen < value && (now = atomicCAS(at, seen, value)) != seen;) seen = now;
    return value ? seen : atomicAdd(at, 0);
}

template <class... Parameters, size_t... i>
void call(void (*kernel)(Parameters...), const Word* arguments, std::index_sequence<i...>) {
    static_assert(((sizeof(Parameters) == sizeof(Word)) && ...), "the host passes only 64-bit words");
    kernel(Parameters(arguments[i])...);
}

// Runs the grid's threads in a shuffled order, several at once. False for the wrong number of arguments.
template <class... Parameters>
bool launch(void (*kernel)(Parameters...), unsigned blocks, unsigned block, const Word* arguments, size_t count) {
    if (count != sizeof...(Parameters)) return false;
    std::vector<unsigned> order(size_t{blocks} * block);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::minstd_rand(unsigned(arguments[0])));
    const size_t lanes = blocks < 8 ? 1 : 3;
    auto run = [&](size_t lane) {
        for (size_t i = lane; i < order.size(); i += lanes) {
            blockIdx = {order[i] / block}, blockDim = {block}, threadIdx = {order[i] % block};
            call(kernel, arguments, std::index_sequence_for<Parameters...>());
        }
    };
    std::vector<std::thread> others;
    for (size_t lane = 1; lane < lanes; ++lane) others.emplace_back(run, lane);
    run(0);
    for (std::thread& other : others) other.join();
    return true;
}

#define LAUNCHER(name)                                                                                  \
    extern "C" bool launch_##name(unsigned blocks, unsigned block, const Word* arguments, size_t count) { \
        return launch(kvbus::name, blocks, block, arguments, count);                                    \
    }
