// The open-addressed table for the index's first blocks, and for the ledger's search for twins.
#pragma once

#include <algorithm>
#include <cstdint>

#include "pages.hpp"

namespace kvbus {

// A multiset of non-zero words under linear probing. A word's top 32 bits choose its home, so they
// must be well mixed; the rest is the caller's. Removal shifts words back and leaves no tombstones.
class Table {
public:
    Table() : slots_(kSmallest) {}

    size_t size() const { return size_; }
    size_t bytes() const { return slots_.bytes(); }
    void prefetch(uint64_t word) const { prefetch_line(&slots_[home(word)]); }

    // The first word from `like`'s home onward that `wanted` accepts, or null.
    template <class Wanted>
    const uint64_t* find(uint64_t like, Wanted wanted) const {
        for (size_t i = home(like); slots_[i]; i = after(i))
            if (wanted(slots_[i])) return &slots_[i];
        return nullptr;
    }
    const uint64_t* find(uint64_t word) const {
        return find(word, [word](uint64_t held) { return held == word; });
    }

    // Visits every word from `like`'s home onward, and gives the free slot after them.
    template <class Visit>
    const uint64_t* scan(uint64_t like, Visit visit) const {
        size_t i = home(like);
        for (; slots_[i]; i = after(i)) visit(slots_[i]);
        return &slots_[i];
    }

    // The caller has made room: see `fit`.
    void insert(uint64_t word) { fill(scan(word, [](uint64_t) {}), word); }
    // The same, into the slot that `scan` gave. The length of a probe cannot be predicted, so a second is costly.
    void fill(const uint64_t* free, uint64_t word) { slots_[free - &slots_[0]] = word, ++size_; }

    void erase(const uint64_t* slot) {
        size_t hole = slot - &slots_[0];
        for (size_t i = after(hole); slots_[i]; i = after(i)) {
            if (distance(home(slots_[i]), i) < distance(hole, i)) continue;
            slots_[hole] = slots_[i];
            hole = i;
        }
        slots_[hole] = 0;
        --size_;
    }

    bool crowded(size_t more) const { return (size_ + more) * 4 > slots_.size() * 3; }
    bool sparse() const { return size_ * 8 < slots_.size() && slots_.size() > kShrinksAbove; }

    // A copy that is half full once `more` words are added.
    Table fitted(size_t more) const {
        Table table;
        table.slots_ = Pages<uint64_t>(std::max(kSmallest, (size_ + more) * 2));
        // Whether a slot is full is unpredictable too, so the words are first gathered without a branch.
        uint64_t words[256];
        for (size_t start = 0; start < slots_.size(); start += 256) {
            size_t count = 0;
            for (size_t i = start; i < std::min(start + 256, slots_.size()); ++i) count += (words[count] = slots_[i]) != 0;
            for (size_t i = 0; i < count; ++i) table.insert(words[i]);
        }
        return table;
    }
    void fit(size_t more) {
        if (crowded(more) || sparse()) *this = fitted(more);
    }

    template <class Visit>
    void each(Visit visit) const {
        for (size_t i = 0; i < slots_.size(); ++i)
            if (slots_[i]) visit(slots_[i]);
    }

private:
    static constexpr size_t kSmallest = 16, kShrinksAbove = 1024;

    size_t home(uint64_t word) const { return (word >> 32) * slots_.size() >> 32; }
    size_t after(size_t i) const { return i + 1 == slots_.size() ? 0 : i + 1; }
    size_t distance(size_t from, size_t to) const { return to >= from ? to - from : to + slots_.size() - from; }

    Pages<uint64_t> slots_;
    size_t size_ = 0;
};

}  // namespace kvbus
