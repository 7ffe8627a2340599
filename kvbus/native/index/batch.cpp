#include "index/batch.hpp"

#include <future>
#include <stdexcept>

namespace kvbus {
namespace {

constexpr size_t kRowsInATurn = 4;
constexpr size_t kRowsForAThread = 16;  // fewer take less time than starting it
constexpr uint8_t kSlowest = kTiers - 1;

const uint32_t* checked_tokens(const Batch::Row& row, std::vector<uint32_t>& narrowed) {
    const auto* tokens = static_cast<const uint32_t*>(row.tokens);
    bool bad = false;
    if (row.type == Batch::Row::kInt32) {
        uint32_t bits = 0;
        for (size_t i = 0; i < row.size; ++i) bits |= tokens[i];
        bad = bits >> 31;
    } else if (row.type == Batch::Row::kWide) {
        const auto* wide = static_cast<const uint64_t*>(row.tokens);
        uint64_t bits = 0;
        if (narrowed.size() < row.size) narrowed.resize(row.size);
        for (size_t i = 0; i < row.size; ++i) bits |= wide[i], narrowed[i] = uint32_t(wide[i]);
        bad = bits >> 32, tokens = narrowed.data();
    }
    if (bad) throw std::invalid_argument("a token is outside 0 to 4294967295; pass token ids");
    return tokens;
}

}  // namespace

void match_batch(const Index& index, const Hasher& hasher, const Batch& batch, const Answers& answers, size_t threads) {
    const size_t rows = batch.prompts.size();
    std::atomic<size_t> next{0};
    auto work = [&] {
        std::vector<uint32_t> narrowed;
        std::vector<Hit> hits;
        for (size_t first; (first = next.fetch_add(kRowsInATurn)) < rows;) {
            for (size_t i = first; i < std::min(first + kRowsInATurn, rows); ++i) {
                const Batch::Row& row = batch.prompts[i];
                const Prompt prompt{checked_tokens(row, narrowed), row.size, row.marks};
                const uint64_t* states = batch.states + i * batch.scopes;
                hits.clear();
                for (size_t scope = 0; scope < batch.scopes; ++scope) {
                    if (scope && states[scope] == states[scope - 1]) break;  // the rest is padding
                    PrefixHashes prefixes(hasher, prompt, reduce(states[scope]));
                    index.give_way();
                    index.match(prefixes, {kSlowest, kSlowest, true}, hits);
                }
                for (const Hit& hit : hits)
                    if (hit.tokens[kSlowest]) answers.set(i, hit.worker, hit.tokens[kSlowest]);
            }
        }
    };
    std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
    while (others.size() + 1 < std::min(threads, rows / kRowsForAThread))
        others.push_back(std::async(std::launch::async, work));
    work();
    for (auto& other : others) other.get();
}

}  // namespace kvbus
