// Reads the long token arrays of a message in one pass, ahead of the general decoder, which would spend
// longer on skipping them than this does on parsing them. Neither function refuses anything: what it does
// not recognise it leaves for that decoder to judge.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvbus {

constexpr int8_t kPackedTokens = 84;  // a MessagePack extension type: little-endian uint32

// The message, with each array of 32-bit integers that follows the string `key` as kPackedTokens.
std::string pack_msgpack(std::string_view message, std::string_view key);

// The array of 32-bit integers under `key` of a JSON object, and where its items lie in the text.
struct Lifted {
    std::vector<uint32_t> tokens;
    size_t from = 0, to = 0;  // both 0 if there is no such array
};
Lifted lift_json(std::string_view object, std::string_view key);

}  // namespace kvbus
