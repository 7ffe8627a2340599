// How deep each block lies in the order of use. An LRU cache holds just the blocks that are no deeper than its size,
// so one order gives the hit at every size.
#pragma once

#include <map>
#include <vector>

#include "history/block_table.hpp"
#include "history/prompt_blocks.hpp"

namespace kvbus {

// The tokens that were last used in each stretch of time. Older stretches are joined, so that each is a small part of
// its own depth, and there are at most a few thousand.
class Generations {
public:
    struct Generation {
        uint64_t first;  // of the numbers that it has taken over
        int64_t tokens;
    };

    uint32_t newest() const { return all_.back().first & BlockTable::kValueMask; }
    size_t find(uint32_t number) const;
    int64_t tokens(size_t place) const { return all_[place].tokens; }
    int64_t tokens_newer_than(size_t place) const;

    void remove(size_t place, int64_t tokens) { all_[place].tokens -= std::min(tokens, all_[place].tokens); }
    void add(int64_t tokens) { all_.back().tokens += tokens; }
    // Starts a new generation if the newest has this many tokens. Places then change.
    void advance(int64_t tokens);

private:
    std::vector<Generation> all_{{0, 0}};  // from the oldest
    size_t join_at_ = 256;
};

// Each model has an order of its own. A large fleet's blocks are sampled by their hash.
class Recency {
public:
    // Sizes are multiples of a model's capacity, from the smallest.
    Recency(size_t most_blocks, std::vector<double> sizes) : table_(most_blocks), most_blocks_(most_blocks), sizes_(sizes) {}

    void set_capacity(uint32_t model, uint64_t tokens);

    // For each size, the prompt's tokens that would be cached, up to `most`.
    std::vector<uint32_t> hits(uint32_t model, const PromptBlocks& prompt, uint32_t most);

    void use(uint32_t model, const PromptBlocks& prompt);
    void use_stored(uint32_t model, const StreamEntries& entries);

    size_t bytes() const { return table_.bytes(); }

private:
    struct Model {
        uint64_t capacity = 0;
        Generations generations;
    };

    Sampling thinned(Sampling sampling) const;
    template <class Hash, class Wanted>
    void use_each(Model& model, Sampling sampling, size_t count, Hash hash, Wanted wanted);

    BlockTable table_;
    size_t most_blocks_;
    std::vector<double> sizes_;
    std::map<uint32_t, Model> models_;
    uint64_t capacity_ = 0;  // of all models
};

}  // namespace kvbus
