// A table of bounded size, with a small value for each block. When it is full it forgets the longest unused.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "pages.hpp"

namespace kvbus {

// A word has 40 bits of a block's hash and a value of 24 bits. A bucket has its words from the newest to the oldest.
// Each shard grows by itself, so that growing takes little time and little extra memory.
class BlockTable {
public:
    static constexpr uint32_t kValueMask = (1 << 24) - 1;
    static constexpr uint32_t kAbsent = ~uint32_t{0};

    explicit BlockTable(size_t most_blocks) : most_words_(most_blocks / kShards) {
        for (auto& shard : shards_) shard = Pages<uint64_t>(kWays);
    }

    void prefetch(uint64_t hash) { prefetch_line(bucket(hash)); }

    uint32_t get(uint64_t hash) {
        const uint64_t* words = bucket(hash);
        const size_t way = find(words, key(hash));
        return way < kWays && words[way] ? words[way] & kValueMask : kAbsent;
    }

    // Gives the block the value that `change` makes of its old one, which may be kAbsent.
    template <class Change>
    void update(uint64_t hash, Change change) {
        uint64_t* words = bucket(hash);
        size_t way = find(words, key(hash));
        if (way == kWays && grow(shards_[hash >> kShardShift])) way = find(words = bucket(hash), key(hash));
        const uint32_t old = way < kWays && words[way] ? words[way] & kValueMask : kAbsent;
        for (way = std::min(way, kWays - 1); way; --way) words[way] = words[way - 1];
        words[0] = key(hash) << 24 | (change(old) & kValueMask);
    }

    size_t bytes() const {
        size_t total = 0;
        for (const auto& shard : shards_) total += shard.bytes();
        return total;
    }

private:
    static constexpr size_t kWays = 8, kShards = 16, kShardShift = 60;  // few enough to be on huge pages

    // A hash's lowest 16 bits are left out, as they decide whether it is sampled. No key is 0.
    static uint64_t key(uint64_t hash) { return (hash >> 16 & ((uint64_t{1} << 39) - 1)) | uint64_t{1} << 39; }
    static uint64_t* bucket(Pages<uint64_t>& shard, uint64_t key) { return &shard[key * kWays & (shard.size() - 1)]; }
    uint64_t* bucket(uint64_t hash) { return bucket(shards_[hash >> kShardShift], key(hash)); }

    // The way that has this key, or else the first empty one, or else kWays.
    static size_t find(const uint64_t* words, uint64_t key) {
        size_t way = 0;
        while (way < kWays && words[way] && words[way] >> 24 != key) ++way;
        return way;
    }

    bool grow(Pages<uint64_t>& shard) {
        if (shard.size() * 2 > most_words_) return false;
        Pages<uint64_t> larger(shard.size() * 2);
        for (size_t i = 0; i < shard.size(); ++i) {
            if (!shard[i]) continue;
            uint64_t* words = bucket(larger, shard[i] >> 24);
            words[find(words, shard[i] >> 24)] = shard[i];
        }
        shard = std::move(larger);
        return true;
    }

    size_t most_words_;  // of one shard
    std::array<Pages<uint64_t>, kShards> shards_;
};

}  // namespace kvbus
