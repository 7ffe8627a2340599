// One worker's entries in the index.
#pragma once

#include <vector>

#include "entry.hpp"
#include "pages.hpp"
#include "simd.hpp"

namespace kvbus {

// A map from hash to mark. A hash's last three bits are ignored, and the mark is kept in their place.
//
// Every eviction is a removal here. So entries sit in buckets, where a removal moves no other entry.
class EntryTable {
public:
    // A table that is about two thirds full once it has this many.
    explicit EntryTable(size_t expected = 0) : buckets_(expected / 10 + 1) {}

    size_t size() const { return size_; }
    size_t bytes() const { return buckets_.bytes(); }
    bool crowded(size_t more) const { return (size_ + more) * 6 > buckets_.size() * kSlots * 5; }
    bool sparse() const { return size_ * 8 < buckets_.size() * kSlots && buckets_.size() > kShrinksAbove; }

    void prefetch(uint64_t hash) const {
        const Bucket& bucket = buckets_[home(hash)];
        prefetch_line(bucket.low), prefetch_line(bucket.high);
    }

    // The hash's mark, or kRemoved if it has no entry.
    uint8_t mark(uint64_t hash) const {
        const auto [at, slot] = find(hash);
        return slot < kSlots ? buckets_[at].low[slot] & kMarkBits : kRemoved;
    }

    // Sets or removes an entry, and gives its mark before. For a new one, the table must not be crowded.
    uint8_t set(uint64_t hash, uint8_t mark) {
        const uint64_t word = (hash & ~uint64_t{kMarkBits}) | mark;
        const auto [at, slot] = find(hash);
        if (slot == kSlots) {
            if (mark) insert(word);
            return kRemoved;
        }
        if (!mark) {
            for (size_t full = home(hash); full != at; full = after(full)) buckets_[full].count_passing(hash, -1);
            --size_;
        }
        return std::exchange(buckets_[at].low[slot], mark ? uint32_t(word) : 0) & kMarkBits;
    }

    // A copy that is the right size once `more` entries are added.
    EntryTable fitted(size_t more) const {
        EntryTable table(size_ + more);
        std::vector<uint8_t> filled(table.buckets_.size());  // quicker than searching a bucket that was just written
        for (size_t at = 0; at < buckets_.size(); ++at) {
            const Bucket& bucket = buckets_[at];
            for (unsigned slots = bucket.free_slots() ^ kAllSlots; slots; slots &= slots - 1) {
                const int slot = __builtin_ctz(slots);
                const uint64_t word = uint64_t{bucket.high[slot]} << 32 | bucket.low[slot];
                size_t to = table.home(word);
                for (; filled[to] == kSlots; to = table.after(to)) table.buckets_[to].count_passing(word, +1);
                table.put(to, filled[to]++, word);
            }
        }
        return table;
    }

private:
    static constexpr unsigned kSlots = 15, kAllSlots = (1 << kSlots) - 1, kShrinksAbove = 64;

    // Two cache lines, one for each half of the entries' words.
    struct Bucket {
        uint32_t low[kSlots];  // 0 for a free slot
        // How many entries found this bucket full and are in a later one, counted by three bits of their hashes.
        uint8_t passed_a[4];
        uint32_t high[kSlots];
        uint8_t passed_b[4];

        unsigned free_slots() const { return equal_numbers(this, 0, 0) & kAllSlots; }
        uint8_t passed(uint64_t hash) const { return (hash & 32 ? passed_a : passed_b)[hash >> 3 & 3]; }
        // A counter that has reached its limit stays there, as its true value is no longer known.
        void count_passing(uint64_t hash, int step) {
            if (passed(hash) != UINT8_MAX) (hash & 32 ? passed_a : passed_b)[hash >> 3 & 3] += step;
        }
    };
    static_assert(sizeof(Bucket) == 128);

    // The entry's bucket and slot. The slot is kSlots if there is no such entry.
    std::pair<size_t, unsigned> find(uint64_t hash) const {
        const size_t first = home(hash);
        size_t at = first;
        do {
            const Bucket& bucket = buckets_[at];
            for (unsigned slots = equal_numbers(&bucket, hash, kMarkBits) & kAllSlots; slots; slots &= slots - 1)
                if (const unsigned slot = __builtin_ctz(slots); bucket.low[slot] && bucket.high[slot] == hash >> 32)
                    return {at, slot};
            if (!bucket.passed(hash)) break;
        } while ((at = after(at)) != first);
        return {at, kSlots};
    }

    void insert(uint64_t word) {
        size_t at = home(word);
        for (; !buckets_[at].free_slots(); at = after(at)) buckets_[at].count_passing(word, +1);
        put(at, __builtin_ctz(buckets_[at].free_slots()), word);
    }

    void put(size_t at, unsigned slot, uint64_t word) {
        buckets_[at].low[slot] = uint32_t(word), buckets_[at].high[slot] = word >> 32;
        ++size_;
    }

    size_t home(uint64_t hash) const { return (hash >> 32) * buckets_.size() >> 32; }
    size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

    Pages<Bucket> buckets_;
    size_t size_ = 0;
};

}  // namespace kvbus
