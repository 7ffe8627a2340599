// The entries that one worker has published, and those that changed since it last did.
#pragma once

#include <unordered_map>
#include <vector>

#include "entry.hpp"
#include "hash/hasher.hpp"
#include "table.hpp"

namespace kvbus {

struct Changes {
    std::vector<uint64_t> hashes;
    std::vector<uint8_t> marks;
};

// Several native blocks can stand for one prefix. Each supports the entry with its own mark, and the
// entry carries the best of them.
class Entries {
public:
    explicit Entries(const Hasher& hasher) : hasher_(hasher) {}

    size_t size() const;
    size_t count(uint8_t mark) const { return counts_[mark]; }
    uint64_t digest() const { return digest_; }
    size_t bytes() const { return tables_[0].bytes() + tables_[1].bytes(); }

    void prefetch(uint64_t state) const;

    // One block's support for the entry of `state` goes from mark `from` to mark `to`.
    void change(uint64_t state, bool first, uint8_t from, uint8_t to);

    Changes take_changes() { return std::exchange(changes_, {}); }
    Changes snapshot() const;

private:
    const Hasher& hasher_;
    Table tables_[2];                                // of a state and a mark; the second has the first blocks
    std::unordered_map<uint64_t, uint32_t> twins_;   // supporters of a word beyond the first
    size_t counts_[kLeads + 1] = {};
    uint64_t digest_ = 0;
    Changes changes_;
};

}  // namespace kvbus
