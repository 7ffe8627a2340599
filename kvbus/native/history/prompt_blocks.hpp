// The blocks of a prompt, or of a message on the stream, that the report follows.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "hash/hasher.hpp"

namespace kvbus {

// An engine may have a block for each token. Such blocks are sampled by their hash, so that about one in 16 tokens is
// followed, and the stream and the prompts agree on which.
struct Sampling {
    uint64_t mask = 0;
    uint64_t tokens;  // that a sampled block stands for

    explicit Sampling(uint64_t block_tokens) : tokens(block_tokens ? block_tokens : 1) {
        while (tokens * 2 <= 16) halve();
    }
    void halve() { mask = mask << 1 | 1, tokens *= 2; }
    bool takes(uint64_t hash) const { return !(hash & mask); }
};

struct PromptBlocks {
    Sampling sampling;
    std::vector<uint64_t> hashes;  // as a worker with this block size and lookahead publishes them
    std::vector<uint32_t> ends;    // in tokens

    // One of the prompt's ids stands for `id_tokens` tokens, which is 1 unless the prompt is from a trace.
    PromptBlocks(const Hasher& hasher, const Prompt& prompt, uint64_t state, size_t block, size_t lookahead,
                 size_t id_tokens)
        : sampling(block * id_tokens) {
        const size_t expected = prompt.size * id_tokens / sampling.tokens;
        hashes.reserve(expected), ends.reserve(expected);
        state = reduce(state);
        for (size_t from = 0, end = block; end + lookahead <= prompt.size; from = end + lookahead, end += block) {
            state = hasher.extend(state, prompt, from, end + lookahead);
            if (const uint64_t hash = hasher.finish(state); sampling.takes(hash))
                hashes.push_back(hash), ends.push_back(end * id_tokens);
        }
    }

    size_t blocks_within(uint32_t tokens) const { return std::upper_bound(ends.begin(), ends.end(), tokens) - ends.begin(); }
    uint64_t last() const { return hashes.empty() ? 0 : hashes.back(); }
    bool has(uint64_t hash) const { return std::find(hashes.rbegin(), hashes.rend(), hash) != hashes.rend(); }
};

// The entries of an update or of a snapshot's page. It owns nothing.
struct StreamEntries {
    const uint8_t *hashes, *marks;
    size_t count;
    Sampling sampling;

    uint64_t hash(size_t i) const {
        uint64_t value;
        std::memcpy(&value, hashes + 8 * i, 8);
        return value;
    }
};

}  // namespace kvbus
