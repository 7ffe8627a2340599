// Reads the long token array of a JSON request in one pass, ahead of the general decoder, which would spend
// longer on skipping it than this does on parsing it. What this does not recognise it leaves for that decoder.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace kvbus {

// The array of 32-bit integers under `key` of a JSON object, and where its items lie in the text.
struct Lifted {
    std::vector<uint32_t> tokens;
    size_t from = 0, to = 0;  // both 0 if there is no such array
};
Lifted lift_json(std::string_view object, std::string_view key);

}  // namespace kvbus
