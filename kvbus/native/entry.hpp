// An entry of the stream: what the ledger writes and the index reads. See schemas/README.md.
#pragma once

#include <cstdint>

namespace kvbus {

// Marks 1 to 4 are the tiers, fastest first.
constexpr uint8_t kRemoved = 0, kTiers = 4, kLeads = 5;
constexpr uint8_t kMarkBits = 7;
constexpr uint8_t kFirst = 8;  // added to the mark of a prompt's first block

// A worker's digest is the sum of these over its entries.
constexpr uint64_t digest_term(uint64_t hash, uint8_t mark) { return mark ? hash * (2 * mark + 1) : 0; }

}  // namespace kvbus
