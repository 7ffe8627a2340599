// Finds a ledger's blocks by native hash.
#pragma once

#include <algorithm>

#include "ledger/column.hpp"
#include "simd.hpp"

namespace kvbus {

// A multimap from native hash to id, in about seven bytes for each. It keeps only one byte of a hash, its tag, so
// the caller checks what it finds against the block. For the same reason it cannot grow: the caller fills a new one.
class NativeTable {
public:
    // A table that is 70% full once it has this many.
    explicit NativeTable(size_t expected = 0) : buckets_(expected * 10 / (7 * kSlots) + 1) {}

    size_t size() const { return size_; }
    size_t bytes() const { return buckets_.bytes(); }
    bool crowded(size_t more) const { return (size_ + more) * 8 > buckets_.size() * kSlots * 7; }
    bool sparse() const { return size_ * 8 < buckets_.size() * kSlots && buckets_.size() > kShrinksAbove; }

    void prefetch(uint64_t native) const {
        const size_t at = key_of(native).home;
        prefetch_line(&buckets_[at]);
        prefetch_line(&buckets_[after(at)]);
    }

    // Visits every id that was inserted with this hash, and now and then another.
    template <class Visit>
    void each_candidate(uint64_t native, Visit visit) const {
        const auto [home, tag] = key_of(native);
        size_t at = home;
        do {
            const Bucket& bucket = buckets_[at];
            for (unsigned slots = bucket.slots_with(tag); slots; slots &= slots - 1)
                visit(bucket.ids[__builtin_ctz(slots)]);
            if (!bucket.passed[tag % kCounters]) return;
        } while ((at = after(at)) != home);
    }

    // The table must not be crowded.
    void insert(uint64_t native, Id id) {
        for (auto [at, tag] = key_of(native);; at = after(at)) {
            Bucket& bucket = buckets_[at];
            if (const unsigned free = bucket.slots_with(0)) {
                const int slot = __builtin_ctz(free);
                bucket.tags[slot] = tag, bucket.ids[slot] = id, ++size_;
                return;
            }
            bucket.count_passing(tag, +1);
        }
    }

    // The id must be in the table, under this hash.
    void erase(uint64_t native, Id id) {
        for (auto [at, tag] = key_of(native);; at = after(at)) {
            Bucket& bucket = buckets_[at];
            for (unsigned slots = bucket.slots_with(tag); slots; slots &= slots - 1) {
                if (bucket.ids[__builtin_ctz(slots)] != id) continue;
                bucket.tags[__builtin_ctz(slots)] = 0, --size_;
                return;
            }
            bucket.count_passing(tag, -1);
        }
    }

private:
    static constexpr size_t kSlots = 12, kCounters = 4, kShrinksAbove = 128;

    struct Bucket {
        uint8_t tags[kSlots];  // 0 for a free slot
        // How many ids found this bucket full and are in a later one, counted by the last bits of their tags.
        uint8_t passed[kCounters];
        Id ids[kSlots];

        // One bit for each slot that has this tag.
        unsigned slots_with(uint8_t tag) const { return equal_bytes(this, tag) & ((1 << kSlots) - 1); }

        // A counter that has reached its limit stays there, as its true value is no longer known.
        void count_passing(uint8_t tag, int step) {
            if (uint8_t& count = passed[tag % kCounters]; count != UINT8_MAX) count += step;
        }
    };
    static_assert(sizeof(Bucket) == 64, "a bucket is one cache line");

    struct Key {
        size_t home;
        uint8_t tag;
    };

    // Native hashes need not be random: some engines' are weak, and tests count from 1.
    Key key_of(uint64_t native) const {
        const uint64_t mixed = (native ^ native >> 32) * 0x9e3779b97f4a7c15;
        return {(mixed >> 32) * buckets_.size() >> 32, std::max(uint8_t(mixed >> 24), uint8_t{1})};
    }

    size_t after(size_t at) const { return at + 1 == buckets_.size() ? 0 : at + 1; }

    Pages<Bucket> buckets_;
    size_t size_ = 0;
};

}  // namespace kvbus
