// Every worker's entries, and the longest resumable prefix among them.
//
// Each worker has a table of its own, so one is dropped or reloaded without a scan. A shared map of first
// blocks finds the workers worth asking. One thread writes, and any number read.
#pragma once

#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "index/entry_table.hpp"
#include "table.hpp"

namespace kvbus {

struct Shape {
    uint32_t block_size, lookahead, reserve;
    bool whole_prompts;  // see `Description.whole_prompts` in kvbus/stream/messages.py
};

struct Hit {
    uint32_t worker;
    uint32_t reach;           // tokens to the deepest entry, resumable or not
    uint32_t tokens[kTiers];  // resumable from this tier or a faster one; only those asked for are set

    bool counts_equal(const Hit& other) const {
        return reach == other.reach && !std::memcmp(tokens, other.tokens, sizeof(tokens));
    }
};

struct Question {
    uint8_t fastest, slowest;  // the tiers to answer for
    bool reserve;              // whether each worker's reserve is kept back
};

// A prompt known only by the hash of every `step` tokens. There are `length / step` of them.
struct GivenPrefixes {
    const std::vector<uint64_t>& hashes;
    size_t step, length;

    size_t size() const { return length; }
    uint64_t hash(size_t tokens) const { return hashes[tokens / step - 1]; }
};

class Index {
public:
    // Worker numbers are small, and the caller's to give out. A worker is hidden until it is shown.
    void open(uint32_t worker, size_t expected);
    void close(uint32_t worker);
    void show(uint32_t worker, Shape shape);
    void hide(uint32_t worker) { show(worker, {}); }

    // Sets and removes entries in order, all at once as far as a reader can tell.
    void apply(uint32_t worker, const uint8_t* hashes, const uint8_t* marks, size_t count);

    // For the writing thread.
    size_t count(uint32_t worker) const { return at(worker).entries.size(); }
    uint64_t digest(uint32_t worker) const { return at(worker).digest; }
    size_t bytes(uint32_t worker) const;

    // `prefixes` has size() tokens, and hash(n) names the first n.
    template <class PrefixHashes>
    void match(PrefixHashes& prefixes, Question question, std::vector<Hit>& hits) const;

    // Each worker answers at those of its blocks' ends that have a hash.
    void match(const GivenPrefixes& prefixes, Question question, std::vector<Hit>& hits) const;

    // Threads that match back to back call this between prompts. Otherwise the writer might never get the lock.
    void give_way() const;

private:
    using Grid = std::pair<uint32_t, uint32_t>;  // block size and lookahead: where a worker has hashes

    struct Worker {
        EntryTable entries;
        Table firsts;
        uint64_t digest = 0;
        Shape shape{};  // all 0 while hidden

        Grid grid() const { return {shape.block_size, shape.lookahead}; }
        bool has(uint64_t hash) const { return entries.mark(hash); }
    };

    template <class PrefixHashes>
    class Search;

    Worker& at(uint32_t worker) const;
    std::unique_lock<std::shared_mutex> lock_to_write();
    void set_shape(Worker& worker, Shape shape);
    void refit(EntryTable& table, size_t more);
    void remove_first(uint32_t worker, uint64_t key);
    static uint64_t first_key(uint64_t hash) { return hash | kMarkBits; }

    std::vector<std::unique_ptr<Worker>> workers_;
    std::unordered_map<uint64_t, std::vector<uint32_t>> workers_by_first_block_;
    std::map<Grid, size_t> grids_;  // the number of shown workers with each grid
    mutable std::shared_mutex mutex_;
    std::atomic<bool> writer_waits_{false};
};

// One prompt against the workers of one grid.
template <class PrefixHashes>
class Index::Search {
public:
    Search(PrefixHashes& prefixes, Grid grid) : prefixes_(prefixes), grid_(grid) {}

    uint64_t hash(size_t blocks) {
        auto& known = known_[blocks % 61];  // a prime, as galloping asks for powers of two
        if (known.first != blocks) known = {blocks, prefixes_.hash(blocks * grid_.first + grid_.second)};
        return known.second;
    }

    // Two entries show that a worker ends where most do, such as at the end of a system prompt.
    void prefetch(const Worker& worker) const {
        worker.entries.prefetch(usual_hash_), worker.entries.prefetch(next_hash_);
    }

    Hit run(uint32_t number, const Worker& worker, Question question) {
        Hit hit{number, 0, {}};
        const size_t kept = std::max(question.reserve ? worker.shape.reserve : 0, grid_.second);
        if (prefixes_.size() < kept + grid_.first) return hit;
        if (kept != kept_) kept_ = kept, most_ = (prefixes_.size() - kept) / grid_.first;
        auto [blocks, here] = deepest(worker);
        hit.reach = uint32_t(blocks * grid_.first);
        const bool one_short = worker.shape.whole_prompts && !grid_.second && hit.reach + grid_.first == prefixes_.size();
        int loaded = one_short ? mark(worker, blocks + 1) : kLeads;  // the tier that has the whole prompt
        if (loaded == 1) loaded = kLeads;
        for (int tier = question.slowest; blocks; --blocks, here = 0, loaded = kLeads) {
            if (!here) here = mark(worker, blocks);
            for (const int fastest = std::min(here, loaded); fastest <= tier + 1; --tier) {
                hit.tokens[tier] = uint32_t(blocks * grid_.first);
                if (tier == question.fastest) return hit;
            }
        }
        return hit;
    }

private:
    // A missing entry is no more use than one that only leads on.
    int mark(const Worker& worker, size_t blocks) {
        const uint8_t found = worker.entries.mark(hash(blocks));
        return found ? found : kLeads;
    }

    // The blocks up to the worker's deepest entry, and that entry's mark if it was read. The first block is known to
    // be there. Entries are closed under prefixes, so try where other workers ended, and then gallop and bisect.
    std::pair<size_t, int> deepest(const Worker& worker) {
        size_t present = 1, absent = most_ + 1;
        int present_mark = 0;
        if (usual_ && usual_ <= most_) {
            if (!(present_mark = worker.entries.mark(usual_hash_))) absent = usual_;
            else if (usual_ == most_ || !worker.has(next_hash_)) return {usual_, present_mark};
            else present = usual_ + 1, present_mark = 0;
        }
        auto probe = [&](size_t blocks) {
            if (blocks <= present || blocks >= absent) return;
            if (const uint8_t found = worker.entries.mark(hash(blocks))) present = blocks, present_mark = found;
            else absent = blocks;
        };
        probe(other_), probe(other_ + 1);
        while (absent > most_ && present < most_) probe(std::min(2 * present, most_));
        while (absent - present > 1) probe((present + absent) / 2);
        // One worker that has more of the prompt must not mislead the search on all that follow it.
        if (present == other_ || !usual_) expect(present);
        else other_ = present;
        return {present, present_mark};
    }

    void expect(size_t blocks) {
        other_ = std::exchange(usual_, blocks);
        usual_hash_ = hash(blocks);
        next_hash_ = (blocks + 1) * grid_.first + grid_.second <= prefixes_.size() ? hash(blocks + 1) : 0;
    }

    PrefixHashes& prefixes_;
    Grid grid_;
    size_t kept_ = SIZE_MAX, most_ = 0;  // the last worker's tokens kept back, and the blocks that this leaves
    size_t usual_ = 0, other_ = 0;       // in blocks, where most workers have ended, and where another has
    uint64_t usual_hash_ = 0, next_hash_ = 0;
    std::pair<size_t, uint64_t> known_[61] = {};
};

template <class PrefixHashes>
void Index::match(PrefixHashes& prefixes, Question question, std::vector<Hit>& hits) const {
    constexpr size_t kPrefetchAhead = 8;
    std::shared_lock lock(mutex_);
    for (const auto& [grid, shown] : grids_) {
        if (prefixes.size() < size_t{grid.first} + grid.second) continue;
        Search<PrefixHashes> search(prefixes, grid);
        const auto found = workers_by_first_block_.find(first_key(search.hash(1)));
        if (found == workers_by_first_block_.end()) continue;
        const std::vector<uint32_t>& numbers = found->second;
        hits.reserve(hits.size() + numbers.size());
        for (size_t i = 0; i < numbers.size(); ++i) {
            if (i + kPrefetchAhead < numbers.size()) search.prefetch(*workers_[numbers[i + kPrefetchAhead]]);
            const Worker& worker = *workers_[numbers[i]];
            if (worker.grid() != grid) continue;
            if (Hit hit = search.run(numbers[i], worker, question); hit.reach) hits.push_back(hit);
        }
    }
}

}  // namespace kvbus
