#include "hash/lift.hpp"

#include <algorithm>
#include <cstring>

#include "simd.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvbus {
namespace {

constexpr size_t kStride = 4096;  // bytes that are read at a time

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

// Reads these bytes as one to eight digits, after at most one space. It takes no branch, as lengths are random.
inline bool read_short(const char* at, size_t size, uint32_t& value) {
    const bool spaced = *at == ' ';
    const size_t digits = size - spaced;
    uint64_t word;
    std::memcpy(&word, at + spaced, 8);
    word ^= 0x3030303030303030;
    const bool well_formed = (digits - 1 < 8) & ((uint8_t(word) != 0) | (digits == 1));
    word <<= -8 * digits % 64;
    const bool all_digits = !((word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0);
    word = (word * (1 + (10 << 8)) >> 8) & 0x00ff00ff00ff00ff;
    word = (word * (1 + (100 << 16)) >> 16) & 0x0000ffff0000ffff;
    value = uint32_t(word * (1 + (uint64_t{10000} << 32)) >> 32);
    return well_formed & all_digits;
}

// Reads "1, 2," two numbers at a time, which is the bulk of any prompt, and stops at anything else.
uint32_t* read_pairs(const char*& start, const char* end, uint32_t* out) {
    const char* at = start;
    for (; end - at >= 32; out += 2) {
        const unsigned commas = equal_bytes(at, ','), later = commas & (commas - 1);
        if (!later) break;
        const size_t first = __builtin_ctz(commas), second = __builtin_ctz(later);
        if (!read_short(at, first, out[0]) || !read_short(at + first + 1, second - first - 1, out[1])) break;
        at += second + 1;
    }
    start = at;
    return out;
}

#ifdef __x86_64__
// Reads "1, 2," four numbers at a time, and stops at anything else. A number is found from the eight bytes before its
// comma, so it may have seven digits, or six after a space. There must be a comma and seven more bytes before `start`.
__attribute__((target("avx2,bmi,popcnt"))) uint32_t* read_fours(const char*& start, const char* end, uint32_t* out) {
    uint16_t commas[kStride + 16];
    size_t count = 0;
    for (const char* at = start; end - at >= 64; at += 64) {
        uint64_t bits = 0;
        for (int i = 0; i < 64; i += 16) bits |= uint64_t{equal_bytes(at + i, ',')} << i;
        uint16_t* next = commas + count;
        count += __builtin_popcountll(bits);
        while (bits)  // always twelve at a time, as a branch for each would be mispredicted
            for (int i = 0; i < 12; ++i) *next++ = uint16_t(at - start + _tzcnt_u64(bits)), bits &= bits - 1;
    }
    size_t done = 0;
    for (; done + 4 <= count; done += 4) {
        using Bytes = uint8_t __attribute__((vector_size(32)));
        using Words = uint64_t __attribute__((vector_size(32)));
        uint64_t before[4];
        for (int i = 0; i < 4; ++i) std::memcpy(&before[i], start + commas[done + i] - 8, 8);
        const Bytes forwards = Bytes(Words{before[0], before[1], before[2], before[3]});
        const __m256i reversal = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x08090a0b0c0d0e0f, 0x0001020304050607));
        const Bytes text = Bytes(_mm256_shuffle_epi8(__m256i(forwards), reversal));  // each number's last digit is lowest
        const Words digits = Words(text - '0' < 10), comma = Words(text == ',');
        const Words number = digits & ~(digits + 1), first_digit = number & ~(number >> 8);
        const Words separator = comma | (Words(text == ' ') & comma >> 8), leading_zero = Words(text == '0') >> 8 << 8;
        if (_mm256_movemask_epi8(__m256i((first_digit & separator >> 8 & ~leading_zero) == 0))) break;
        const __m256i twos = _mm256_maddubs_epi16(__m256i(Words(text - '0') & number), _mm256_set1_epi16(10 << 8 | 1));
        const __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(100 << 16 | 1));
        const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out + done), _mm_madd_epi16(packed, _mm_set1_epi32(10000 << 16 | 1)));
    }
    if (done) start += commas[done - 1] + 1;
    return out + done;
}

bool can_read_fours() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi"); }
#else
constexpr auto read_fours = read_pairs;
bool can_read_fours() { return false; }
#endif

// Reads "1, 2]" up to the bracket, or gives null.
const char* read_numbers(const char* at, const char* end, std::vector<uint32_t>& tokens) {
    bool by_fours = can_read_fours();
    for (size_t count = 0;;) {
        const char* stop = at + std::min<size_t>(kStride, end - at);
        tokens.resize(count + (stop - at) / 2 + 1);  // a number takes at least two bytes
        if (!by_fours) {
            count = read_pairs(at, stop, &tokens[count]) - tokens.data();
        } else if (count >= 4) {
            count = read_fours(at, stop, &tokens[count]) - tokens.data();
            by_fours = stop - at < 128;  // it scans the whole stride first, which is wasted on another layout
        }
        while (at < end && is_space(*at)) ++at;
        uint64_t value = 0;
        size_t digits = 0;
        for (; digits < 11 && digits < size_t(end - at) && uint8_t(at[digits] - '0') < 10; ++digits)
            value = value * 10 + uint8_t(at[digits] - '0');
        if (!digits || value >> 32 || (*at == '0' && digits > 1)) return nullptr;
        tokens[count++] = uint32_t(value);
        at += digits;
        while (at < end && is_space(*at)) ++at;
        if (at == end || *at != ',') return tokens.resize(count), at < end && *at == ']' ? at : nullptr;
        ++at;
    }
}

}  // namespace

Lifted lift_json(std::string_view object, std::string_view key) {
    const char *begin = object.data(), *end = begin + object.size();
    Lifted found;
    int depth = 0;
    for (const char* at = begin; at < end; ++at) {
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        if (*at != '"') continue;
        const char* text = ++at;
        while (at < end && *at != '"') at += *at == '\\' && end - at > 1 ? 2 : 1;
        if (at == end) break;
        if (depth != 1 || std::string_view(text, at - text) != key) continue;
        if (found.to) return {};  // the key is repeated
        const char* next = at + 1;
        for (char wanted : {':', '['}) {
            while (next < end && is_space(*next)) ++next;
            if (next == end || *next++ != wanted) return {};
        }
        found.tokens.reserve((end - next) / 5);  // most ids have five digits and a comma
        if (!(at = read_numbers(next, end, found.tokens))) return {};
        found.from = next - begin, found.to = at - begin;
    }
    return found;
}

}  // namespace kvbus
