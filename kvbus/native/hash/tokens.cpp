#include "hash/tokens.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace kvbus {
namespace {

// No message here may quote a token: they reach the log.
[[noreturn]] void refuse(const char* why) { throw std::invalid_argument(why); }

struct MsgpackReader {
    const uint8_t *at, *end;

    uint64_t big_endian(size_t bytes) {
        if (size_t(end - at) < bytes) refuse("the token list is cut short");
        uint64_t value = 0;
        while (bytes--) value = value << 8 | *at++;
        return value;
    }

    bool at_array() const { return at < end && (*at >> 4 == 0x9 || *at == 0xdc || *at == 0xdd); }

    size_t array() {
        if (!at_array()) refuse("the tokens are not a list");
        uint8_t type = *at++;
        size_t count = type < 0xdc ? type & 0xf : big_endian(type == 0xdc ? 2 : 4);
        if (count > size_t(end - at)) refuse("the token list is cut short");
        return count;
    }

    uint64_t token() {
        uint64_t type = big_endian(1);
        if (type < 0x80) return type;
        if (type < 0xcc || type > 0xd3) refuse("a token is negative or not an integer");
        size_t bytes = size_t{1} << (type & 3);
        uint64_t value = big_endian(bytes);
        if (type >= 0xd0 && value >> (8 * bytes - 1)) refuse("a token is negative or not an integer");
        return value;
    }

    // Reads uint16 and uint32 items, the bulk of any prompt, and stops at anything else.
    // Their order is random, so telling them apart must not take a branch.
    size_t common_tokens(uint32_t* out, size_t most) {
        size_t count = 0;
        const uint8_t* p = at;
        for (; count < most && end - p >= 5; ++count) {
            size_t wide = size_t{*p} - 0xcd;
            if (wide > 1) break;
            uint32_t word;
            std::memcpy(&word, p + 1, 4);
            out[count] = __builtin_bswap32(word) >> (16 - 16 * wide);
            p += 3 + 2 * wide;
        }
        at = p;
        return count;
    }
};

void set(Tokens& tokens, size_t position, uint64_t token) {
    if (token >> 63) refuse("a token has more than 63 bits");
    tokens.low[position] = uint32_t(token);
    if (token >> 32) tokens.high.push_back({position, token >> 32 << 32});
}

}  // namespace

Tokens Tokens::from_msgpack(const uint8_t* data, size_t size) {
    MsgpackReader reader{data, data + size};
    Tokens tokens;
    size_t count = reader.array();
    tokens.paired = count && reader.at_array();
    if (tokens.paired) {
        for (size_t i = 0; i < count; ++i) {
            if (reader.array() != 2) refuse("a token pair does not have two members");
            uint64_t first = reader.token();
            if (i == 0) tokens.push(first);
            if (first != tokens.at(i)) refuse("token pairs do not overlap");
            tokens.push(reader.token());
        }
        return tokens;
    }
    tokens.low.resize(count);
    for (size_t i = 0; (i += reader.common_tokens(tokens.low.data() + i, count - i)) < count; ++i)
        set(tokens, i, reader.token());
    return tokens;
}

uint64_t Tokens::at(size_t position) const {
    auto mark = std::partition_point(high.begin(), high.end(), [&](const Mark& m) { return m.position < position; });
    return low[position] | (mark != high.end() && mark->position == position ? mark->value : 0);
}

void Tokens::push(uint64_t token) {
    low.push_back(0);
    set(*this, low.size() - 1, token);
}

Tokens Tokens::slice(size_t from, size_t to) const {
    Tokens part;
    part.low.assign(low.begin() + from, low.begin() + to);
    for (const Mark& mark : high)
        if (mark.position >= from && mark.position < to) part.high.push_back({mark.position - from, mark.value});
    return part;
}

}  // namespace kvbus
