#include "ledger/entries.hpp"

#include <numeric>
#include <unordered_set>

namespace kvbus {
namespace {

// The states of sibling blocks may differ in their last bits alone, and the table goes by the first.
// Multiplying by an odd number modulo 2^61 spreads them, and keeps them distinct.
constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;

// The best mark that any word with the state of `like` has.
uint8_t best(const Table& table, uint64_t like) {
    uint8_t found = kMarkBits;
    table.find(like, [&](uint64_t held) {
        if ((held ^ like) <= kMarkBits) found = std::min<uint8_t>(found, held & kMarkBits);
        return false;
    });
    return found == kMarkBits ? kRemoved : found;
}

}  // namespace

uint64_t word_of(uint64_t state) { return (state << 3) * kSpread; }

size_t Entries::size() const { return std::accumulate(counts_ + 1, std::end(counts_), size_t{0}); }

void Entries::prefetch(uint64_t state) const { tables_[0].prefetch(word_of(state)); }

std::pair<uint8_t, uint8_t> Entries::support(uint64_t state, bool first, uint8_t from, uint8_t to) {
    Table& table = tables_[first];
    table.fit(1);
    const uint64_t bare = word_of(state);
    const uint64_t* words[kMarkBits + 1] = {};  // the entry's, by mark
    unsigned marks = 0;
    const uint64_t* free = table.scan(bare, [&](const uint64_t& held) {
        if ((held ^ bare) <= kMarkBits) words[held & kMarkBits] = &held, marks |= 1 << (held & kMarkBits);
    });
    const uint8_t before = marks ? __builtin_ctz(marks) : kRemoved;
    if (words[to]) ++twins_[bare | to];
    else if (to) table.fill(free, bare | to), marks |= 1 << to;
    if (from) {
        auto twin = twins_.empty() ? twins_.end() : twins_.find(bare | from);
        if (twin == twins_.end()) table.erase(words[from]), marks &= ~(1 << from);
        else if (--twin->second == 0) twins_.erase(twin);
    }
    return {before, marks ? __builtin_ctz(marks) : kRemoved};
}

void Entries::expect_changes(size_t more) {
    changes_.hashes.reserve(changes_.hashes.size() + more);
    changes_.marks.reserve(changes_.marks.size() + more);
}

void Entries::change(uint64_t state, bool first, uint8_t from, uint8_t to) {
    const auto [before, after] = expects_twins_ ? support(state, first, from, to) : std::pair(from, to);
    if (after == before) return;

    const uint64_t hash = hasher_->finish(state);
    digest_ += digest_term(hash, after) - digest_term(hash, before);
    --counts_[before], ++counts_[after];
    changes_.hashes.push_back(hash);
    changes_.marks.push_back(after && first ? after | kFirst : after);
}

void Entries::withdraw_all(Tree& tree) {
    tree.each([&](Id id) {
        Block& block = tree[id];
        if (block.published) change(block.state, block.first, block.published, kRemoved);
        block.published = kRemoved;
    });
}

Changes Entries::snapshot(const Tree& tree) const {
    Changes all;
    all.hashes.reserve(size());
    all.marks.reserve(size());
    std::unordered_set<uint64_t> written;  // of the words that twins share
    tree.each([&](Id id) {
        const Block& block = tree[id];
        if (!block.published) return;
        if (const uint64_t word = word_of(block.state) | block.published; expects_twins_) {
            if (block.published != best(tables_[block.first], word)) return;
            if (twins_.count(word) && !written.insert(word).second) return;
        }
        all.hashes.push_back(hasher_->finish(block.state));
        all.marks.push_back(block.first ? block.published | kFirst : block.published);
    });
    return all;
}

}  // namespace kvbus
