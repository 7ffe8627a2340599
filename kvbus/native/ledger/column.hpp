// An array with one record for each of a ledger's blocks.
#pragma once

#include <cstdint>
#include <vector>

#include "pages.hpp"

namespace kvbus {

using Id = uint32_t;  // 0 is no block

constexpr size_t kColumnChunk = 4096;  // a column grows by this many records at a time

// A growing array of zeroed records that never move.
template <class T>
class Column {
public:
    T& operator[](Id id) { return chunks_[id / kColumnChunk][id % kColumnChunk]; }
    const T& operator[](Id id) const { return chunks_[id / kColumnChunk][id % kColumnChunk]; }
    size_t bytes() const { return chunks_.size() * kColumnChunk * sizeof(T); }
    void grow_to(Id id) {
        while (chunks_.size() <= id / kColumnChunk) chunks_.emplace_back(kColumnChunk);
    }

private:
    std::vector<Pages<T>> chunks_;
};

}  // namespace kvbus
