#include "hash/lift.hpp"

#include <cstring>

namespace kvbus {
namespace {

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

// Reads "1, 2]" up to the bracket, or gives null.
const char* read_numbers(const char* at, const char* end, std::vector<uint32_t>& tokens) {
    for (;;) {
        while (at < end && is_space(*at)) ++at;
        uint64_t value = 0, word = 0;
        if (end - at >= 8) std::memcpy(&word, at, 8);
        word ^= 0x3030303030303030;
        const uint64_t others = (word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0;
        size_t digits = others ? __builtin_ctzll(others) / 8 : 0;
        if (digits) {  // up to seven at once, as their number is too random for a branch
            word <<= 64 - 8 * digits;
            word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;
            word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
            value = uint32_t(word * 10000 + (word >> 32));
        } else {
            for (; digits < 11 && digits < size_t(end - at) && uint8_t(at[digits] - '0') < 10; ++digits)
                value = value * 10 + uint8_t(at[digits] - '0');
        }
        if (!digits || value >> 32 || (*at == '0' && digits > 1)) return nullptr;
        tokens.push_back(uint32_t(value));
        at += digits;
        while (at < end && is_space(*at)) ++at;
        if (at == end || *at != ',') return at < end && *at == ']' ? at : nullptr;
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
        found.tokens.reserve((end - next) / 2);
        if (!(at = read_numbers(next, end, found.tokens))) return {};
        found.from = next - begin, found.to = at - begin;
    }
    return found;
}

}  // namespace kvbus
