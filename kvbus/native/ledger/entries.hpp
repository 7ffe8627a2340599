// The entries that one worker has published, and those that changed since it last did.
#pragma once

#include <unordered_map>
#include <vector>

#include "entry.hpp"
#include "hash/hasher.hpp"
#include "ledger/tree.hpp"
#include "table.hpp"

namespace kvbus {

// Turns a hash state into a key for a Table, leaving the last three bits free for a mark.
uint64_t word_of(uint64_t state);

struct Changes {
    std::vector<uint64_t> hashes;
    std::vector<uint8_t> marks;
};

// Several native blocks can stand for one prefix. Each of these twins supports the entry with its own mark,
// and the entry carries the best of them. That takes a table, and a cache miss for each change, which most
// workers never need: until the ledger says that there may be twins, a block's mark is its entry's.
class Entries {
public:
    explicit Entries(const Hasher& hasher) : hasher_(&hasher) {}

    size_t size() const;
    size_t count(uint8_t mark) const { return counts_[mark]; }
    uint64_t digest() const { return digest_; }
    size_t bytes() const { return tables_[0].bytes() + tables_[1].bytes(); }

    bool expects_twins() const { return expects_twins_; }
    void expect_twins() { expects_twins_ = true; }
    // Adds to the table a block that was published before twins were expected.
    void enter(uint64_t state, bool first, uint8_t mark) { support(state, first, kRemoved, mark); }
    void prefetch(uint64_t state) const;

    void expect_changes(size_t more);
    // One block's support for the entry of `state` goes from mark `from` to mark `to`.
    void change(uint64_t state, bool first, uint8_t from, uint8_t to);

    // Removes the entry of every block in the tree.
    void withdraw_all(Tree& tree);

    Changes take_changes() { return std::exchange(changes_, {}); }
    Changes snapshot(const Tree& tree) const;

private:
    // The entry's mark before and after.
    std::pair<uint8_t, uint8_t> support(uint64_t state, bool first, uint8_t from, uint8_t to);

    bool expects_twins_ = false;
    const Hasher* hasher_;
    // A word for each pair of a hash state and a mark that some block supports. `tables_[1]` has the blocks that
    // start a prompt, and `tables_[0]` has all the others.
    Table tables_[2];
    // A table holds each word once. When several blocks support the same word, this counts the additional ones.
    std::unordered_map<uint64_t, uint32_t> twins_;
    size_t counts_[kLeads + 1] = {};
    uint64_t digest_ = 0;
    Changes changes_;
};

}  // namespace kvbus
