// The canonical hash's arithmetic: integers modulo 2^61 - 1, and SipHash-1-3 of one word.
// The GPU's kernels are compiled with this same text (see kvbus/consumer/cuda/device.py), so it must not
// include any further header.
#pragma once

#include <cstdint>

namespace kvbus {

using u128 = unsigned __int128;

constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;

constexpr uint64_t reduce(uint64_t x) {
    x = (x & kPrime) + (x >> 61);
    return x >= kPrime ? x - kPrime : x;
}

// x is below 2^124.
constexpr uint64_t reduce_wide(u128 x) { return reduce((uint64_t(x) & kPrime) + uint64_t(x >> 61)); }

// a * b + c
constexpr uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) { return reduce_wide(u128(a) * b + c); }

struct SipState {
    uint64_t v0, v1, v2, v3;

    static constexpr uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }
    constexpr void round() {
        v0 += v1, v1 = rotate(v1, 13) ^ v0, v0 = rotate(v0, 32);
        v2 += v3, v3 = rotate(v3, 16) ^ v2;
        v0 += v3, v3 = rotate(v3, 21) ^ v0;
        v2 += v1, v1 = rotate(v1, 17) ^ v2, v2 = rotate(v2, 32);
    }
    constexpr void absorb(uint64_t word) { v3 ^= word, round(), v0 ^= word; }
};

constexpr uint64_t siphash13(uint64_t key0, uint64_t key1, uint64_t word) {
    SipState s{key0 ^ 0x736f6d6570736575, key1 ^ 0x646f72616e646f6d, key0 ^ 0x6c7967656e657261,
               key1 ^ 0x7465646279746573};
    s.absorb(word);
    s.absorb(uint64_t{8} << 56);  // the message's length
    s.v2 ^= 0xff;
    s.round(), s.round(), s.round();
    return s.v0 ^ s.v1 ^ s.v2 ^ s.v3;
}

}  // namespace kvbus
