// Many prompts against the index, on several threads.
#pragma once

#include "hash/hasher.hpp"
#include "index/index.hpp"

namespace kvbus {

struct Batch {
    // Tokens as the caller has them. The thread that takes the prompt checks and narrows them.
    struct Row {
        enum Type { kUint32, kInt32, kWide };
        const void* tokens;
        size_t size;
        Type type;
        std::vector<Mark> marks;
    };

    std::vector<Row> prompts;
    const uint64_t* states;  // `scopes` first states for each prompt, as one alias can name several models
    size_t scopes;
};

// Prompts by workers.
struct Answers {
    int32_t* cells;
    size_t rows, width;
    std::vector<size_t> columns;  // by worker number; `width` for one that has none

    void set(size_t row, uint32_t worker, uint32_t tokens) const {
        if (worker < columns.size() && columns[worker] < width) cells[row * width + columns[worker]] = int32_t(tokens);
    }
};

// Sets the cells that are not 0. Throws std::invalid_argument for a token out of range.
void match_batch(const Index& index, const Hasher& hasher, const Batch& batch, const Answers& answers, size_t threads);

}  // namespace kvbus
