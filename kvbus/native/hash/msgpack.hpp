// Reads tokens from MessagePack.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "refuse.hpp"

namespace kvbus {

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

    // Reads an array of 16 or more unsigned 32-bit integers, or says that there is none here.
    bool short_tokens(std::vector<uint32_t>& tokens) {
        if (end - at < 5 || (*at != 0xdc && *at != 0xdd)) return false;
        const size_t count = big_endian(*at++ == 0xdc ? 2 : 4);
        if (count > size_t(end - at)) return false;
        tokens.resize(count);
        for (size_t i = 0; (i += common_tokens(tokens.data() + i, count - i)) < count; ++i) {
            if (at == end || (*at >= 0x80 && (*at < 0xcc || *at > 0xce || end - at <= 1 << (*at & 3)))) return false;
            tokens[i] = uint32_t(token());
        }
        return true;
    }
};

}  // namespace kvbus
