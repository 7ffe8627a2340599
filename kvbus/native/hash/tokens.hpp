// An engine's tokens, read from the wire's bytes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "hash/hasher.hpp"

namespace kvbus {

// Tokens of up to 63 bits. The rare wide one keeps its high half as a mark, so the hash sees 32-bit lanes.
struct Tokens {
    std::vector<uint32_t> low;
    std::vector<Mark> high;
    bool paired = false;  // they came as overlapping pairs: (a, b), (b, c) is a, b, c

    // A MessagePack array of integers, or of overlapping pairs. Throws std::invalid_argument.
    static Tokens from_msgpack(const uint8_t* data, size_t size);
    // Appends the integer `field` of each object in a JSON array. Throws std::invalid_argument.
    void append_json(std::string_view json, std::string_view field);

    size_t size() const { return low.size(); }
    uint64_t at(size_t position) const;
    void push(uint64_t token);
    Tokens slice(size_t from, size_t to) const;
};

}  // namespace kvbus
