// A cache group: its copies of each block, and its rule for resuming.
#pragma once

#include <algorithm>
#include <limits>

#include "entry.hpp"
#include "ledger/tree.hpp"

namespace kvbus {

constexpr uint16_t kEndless = std::numeric_limits<uint16_t>::max();

// One block, in one group and tier.
struct Cell {
    uint16_t copies;
    // How many more blocks in a row, held in this tier or a faster one, the group needs before it can
    // resume: 0 if it can here, kEndless if it never can below. A child's follows from its parent's.
    uint16_t shortfall;
};

struct Need {
    enum Kind : uint8_t { kEvery, kLast, kChunk, kUnknown };

    Kind kind;
    uint32_t block_size;
    uint32_t span;  // kLast: blocks. kChunk: tokens
    uint32_t sink;  // kLast: leading blocks that are needed too

    bool operator==(const Need& other) const {
        return kind == other.kind && block_size == other.block_size && span == other.span && sink == other.sink;
    }

    // The shortfall at `end` tokens, from the one at `start`. The tree may be finer or coarser than the group.
    uint16_t step(uint16_t shortfall, uint32_t start, uint32_t end, bool held) const {
        if (kind == kUnknown) return kEndless;
        if (end - start == block_size && kind == kEvery && held) return shortfall;
        const uint32_t from = start / block_size, to = end / block_size;
        if (from == to) return shortfall;
        // This step passes over some of the group's blocks. The tree has no record of them, so they are not held.
        if (to - from > 1) shortfall = over(shortfall, from + 1, to - 1, false);
        return over(shortfall, to, to, held && end % block_size == 0);
    }

private:
    // The shortfall after the group's blocks `first` to `last`, counted from 1. They are either one block that is
    // held, or any number of blocks that are not.
    uint16_t over(uint16_t shortfall, uint32_t first, uint32_t last, bool held) const {
        if (kind == kChunk) {
            const uint64_t into_chunk = uint64_t{last} * block_size % span;
            if (into_chunk == 0) return 0;
            if (into_chunk <= block_size) shortfall = 0;
        }
        if (shortfall == kEndless) return kEndless;
        if (held) return shortfall - (shortfall > 0);
        return kind == kLast && first > sink ? uint16_t(std::min<uint32_t>(span, kEndless)) : kEndless;
    }
};

struct Group {
    int64_t key;
    Need need;
    Column<Cell> cells[kTiers];  // empty for a tier that the worker has not used
};

}  // namespace kvbus
