// Compares 16 values at once.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvbus {

// One bit for each of the 16 bytes from `start` that equals `byte`.
inline unsigned equal_bytes(const void* start, uint8_t byte) {
#ifdef __SSE2__
    const __m128i all = _mm_loadu_si128(static_cast<const __m128i*>(start));
    return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi8(char(byte))));
#else
    unsigned bits = 0;
    for (int i = 0; i < 16; ++i) bits |= unsigned(static_cast<const uint8_t*>(start)[i] == byte) << i;
    return bits;
#endif
}

// One bit for each of the 16 numbers from `start` that equals `number`, apart from the bits in `ignored`.
inline unsigned equal_numbers(const void* start, uint32_t number, uint32_t ignored) {
#ifdef __SSE2__
    const auto four = [&](int i) {
        const __m128i held = _mm_loadu_si128(static_cast<const __m128i*>(start) + i);
        return _mm_cmpeq_epi32(_mm_or_si128(held, _mm_set1_epi32(ignored)), _mm_set1_epi32(number | ignored));
    };
    return _mm_movemask_epi8(_mm_packs_epi16(_mm_packs_epi32(four(0), four(1)), _mm_packs_epi32(four(2), four(3))));
#else
    uint32_t held[16];
    std::memcpy(held, start, sizeof(held));
    unsigned bits = 0;
    for (int i = 0; i < 16; ++i) bits |= unsigned((held[i] | ignored) == (number | ignored)) << i;
    return bits;
#endif
}

}  // namespace kvbus
