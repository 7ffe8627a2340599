// Compares 16 bytes at once.
#pragma once

#include <cstdint>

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

}  // namespace kvbus
