#include "hash/lift.hpp"

#include <algorithm>
#include <cstring>

#include "simd.hpp"

namespace kvbus {
namespace {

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

// Reads "1, 2]" up to the bracket, or gives null.
const char* read_numbers(const char* at, const char* end, std::vector<uint32_t>& tokens) {
    constexpr size_t kStride = 4096;  // bytes for which there is room at a time, at two bytes for each number
    for (size_t count = 0;;) {
        tokens.resize(count + std::min<size_t>(kStride, end - at) / 2 + 1);
        count = read_pairs(at, at + std::min<size_t>(kStride, end - at), &tokens[count]) - tokens.data();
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
