// The canonical hash under one secret.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "hash/field.hpp"

namespace kvbus {

// A value added to the token at one position: a media item's digest, or a wide token's high half.
struct Mark {
    size_t position;
    uint64_t value;
};

// Tokens, with their marks in order of position. It owns neither.
struct Prompt {
    const uint32_t* tokens;
    size_t size;
    const std::vector<Mark>& marks;
};

class Hasher {
public:
    static constexpr size_t kRun = 256;  // the most tokens in one dot product

    // base^(kRun - 1) down to base^0, whole and in 21-bit limbs. A run of n tokens uses the last n.
    struct Weights {
        uint64_t whole[kRun];
        uint64_t limbs[3][kRun];
    };

    // The vector paths that this processor has, fastest last.
    static std::vector<std::string> paths();

    Hasher(uint64_t base, uint64_t key0, uint64_t key1, const std::string& path);

    uint64_t finish(uint64_t state) const { return siphash13(key0_, key1_, state); }
    uint64_t power(size_t exponent) const;

    // The state at `to`, from the state at `from`.
    uint64_t extend(uint64_t state, const Prompt& prompt, size_t from, size_t to) const;

private:
    uint64_t key0_, key1_;
    uint64_t powers_[kRun + 1];
    Weights weights_;
    u128 (*dot_)(const Weights&, const uint32_t*, size_t);
};

// The hash of any prefix of one prompt. It reads tokens only as far as it is asked.
class PrefixHashes {
public:
    PrefixHashes(const Hasher& hasher, const Prompt& prompt, uint64_t first_state)
        : hasher_(hasher), prompt_(prompt), states_{first_state} {
        states_.reserve(prompt.size / Hasher::kRun + 1);
    }

    size_t size() const { return prompt_.size; }

    uint64_t hash(size_t length) {
        constexpr size_t run = Hasher::kRun;
        for (size_t i = states_.size(); i <= length / run; ++i)
            states_.push_back(hasher_.extend(states_.back(), prompt_, (i - 1) * run, i * run));
        return hasher_.finish(hasher_.extend(states_[length / run], prompt_, length / run * run, length));
    }

private:
    const Hasher& hasher_;
    const Prompt& prompt_;
    std::vector<uint64_t> states_;  // one for every kRun tokens
};

}  // namespace kvbus
