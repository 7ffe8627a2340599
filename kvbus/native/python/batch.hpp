// A batch of prompts, from the arrays of kvbus/consumer/batch.py.
#pragma once

#include <deque>

#include "index/batch.hpp"
#include "python/convert.hpp"

namespace kvbus {

// Holds the buffers that its batch points into.
class BatchArguments {
public:
    BatchArguments(nb::handle tokens, nb::handle offsets, nb::handle states, nb::handle media);

    Batch batch;

private:
    void read_separate(nb::handle prompts);
    void read_flat(nb::handle tokens, nb::handle offsets);

    Buffer states_;
    std::optional<Buffer> flat_;
    std::deque<QueryTokens> separate_;
};

// Separate prompts as one array of uint32 tokens, and one of uint64 offsets.
std::pair<nb::bytes, nb::bytes> flatten(nb::handle prompts);

}  // namespace kvbus
