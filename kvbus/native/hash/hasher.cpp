#include "hash/hasher.hpp"

#include <algorithm>
#include <stdexcept>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvbus {
namespace {

constexpr int kLimbBits = 21;

u128 dot_portable(const Hasher::Weights& weights, const uint32_t* tokens, size_t count) {
    const uint64_t* weight = weights.whole + Hasher::kRun - count;
    u128 sum = 0;
    for (size_t i = 0; i < count; ++i) sum += u128(weight[i]) * tokens[i];
    return sum;
}

#ifdef __x86_64__
// A token times a limb has 53 bits, so a whole run adds up in 64-bit lanes with no carry.
__attribute__((target("avx2"))) u128 dot_avx2(const Hasher::Weights& weights, const uint32_t* tokens,
                                              size_t count) {
    if (count < 32) return dot_portable(weights, tokens, count);  // folding the lanes would cost more
    const size_t skipped = Hasher::kRun - count, vectored = count & ~size_t{3};
    __m256i sums[3] = {};
    for (size_t i = 0; i < vectored; i += 4) {
        __m256i four = _mm256_cvtepu32_epi64(_mm_loadu_si128(reinterpret_cast<const __m128i*>(tokens + i)));
        for (int limb = 0; limb < 3; ++limb) {
            __m256i weight = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(weights.limbs[limb] + skipped + i));
            sums[limb] = _mm256_add_epi64(sums[limb], _mm256_mul_epu32(four, weight));
        }
    }
    u128 sum = dot_portable(weights, tokens + vectored, count - vectored);
    for (int limb = 0; limb < 3; ++limb) {
        __m128i two = _mm_add_epi64(_mm256_castsi256_si128(sums[limb]), _mm256_extracti128_si256(sums[limb], 1));
        sum += u128(uint64_t(_mm_cvtsi128_si64(two)) + uint64_t(_mm_extract_epi64(two, 1))) << (limb * kLimbBits);
    }
    return sum;
}
#endif

}  // namespace

std::vector<std::string> Hasher::paths() {
    std::vector<std::string> found{"portable"};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) found.push_back("avx2");
#endif
    return found;
}

Hasher::Hasher(uint64_t base, uint64_t key0, uint64_t key1, const std::string& path)
    : key0_(key0), key1_(key1), dot_(dot_portable) {
    auto known = paths();
    if (std::find(known.begin(), known.end(), path) == known.end())
        throw std::invalid_argument("this processor has no vector path named " + path);
#ifdef __x86_64__
    if (path == "avx2") dot_ = dot_avx2;
#endif
    powers_[0] = 1;
    for (size_t i = 0; i < kRun; ++i) {
        powers_[i + 1] = multiply_add(powers_[i], reduce(base), 0);
        weights_.whole[kRun - 1 - i] = powers_[i];
        for (int limb = 0; limb < 3; ++limb)
            weights_.limbs[limb][kRun - 1 - i] = powers_[i] >> (limb * kLimbBits) & ((1 << kLimbBits) - 1);
    }
}

uint64_t Hasher::power(size_t exponent) const {
    uint64_t result = powers_[exponent % kRun], square = powers_[kRun];
    for (exponent /= kRun; exponent; exponent >>= 1) {
        if (exponent & 1) result = multiply_add(result, square, 0);
        square = multiply_add(square, square, 0);
    }
    return result;
}

uint64_t Hasher::extend(uint64_t state, const Prompt& prompt, size_t from, size_t to) const {
    for (size_t at = from; at < to; at += kRun) {
        size_t count = std::min(kRun, to - at);
        state = reduce_wide(u128(state) * powers_[count] + dot_(weights_, prompt.tokens + at, count));
    }
    auto mark = std::partition_point(prompt.marks.begin(), prompt.marks.end(),
                                     [from](const Mark& m) { return m.position < from; });
    for (; mark != prompt.marks.end() && mark->position < to; ++mark)
        state = multiply_add(mark->value, power(to - 1 - mark->position), state);
    return state;
}

}  // namespace kvbus
