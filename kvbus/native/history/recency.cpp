#include "history/recency.hpp"

#include <algorithm>

#include "entry.hpp"

namespace kvbus {
namespace {

constexpr int64_t kGenerationsInCapacity = 256, kGenerationsInDepth = 64;
constexpr uint64_t kSparsestSample = 0xffff;

}  // namespace

size_t Generations::find(uint32_t number) const {
    const uint64_t now = all_.back().first, age = (now - number) & BlockTable::kValueMask;
    const auto after = std::partition_point(all_.begin() + 1, all_.end(),
                                            [&](const Generation& each) { return each.first + age <= now; });
    return after - all_.begin() - 1;
}

int64_t Generations::tokens_newer_than(size_t place) const {
    int64_t total = 0;
    while (++place < all_.size()) total += all_[place].tokens;
    return total;
}

void Generations::advance(int64_t tokens) {
    if (all_.back().tokens < tokens) return;
    if (all_.size() >= join_at_) {
        std::vector<Generation> joined;
        int64_t depth = 0;
        for (auto each = all_.rbegin(); each != all_.rend(); ++each) {
            if (!joined.empty() && joined.back().tokens + each->tokens <= std::max(tokens, depth / kGenerationsInDepth))
                joined.back() = {each->first, joined.back().tokens + each->tokens};
            else
                joined.push_back(*each);
            depth += each->tokens;
        }
        all_.assign(joined.rbegin(), joined.rend());
        join_at_ = all_.size() + 256;
    }
    all_.push_back({all_.back().first + 1, 0});
}

void Recency::set_capacity(uint32_t model, uint64_t tokens) {
    capacity_ += tokens - models_[model].capacity;
    models_[model].capacity = tokens;
}

// The blocks of the largest size should fill no more than half of the table.
Sampling Recency::thinned(Sampling sampling) const {
    while (capacity_ * sizes_.back() > double(sampling.tokens) * most_blocks_ / 2 && sampling.mask < kSparsestSample)
        sampling.halve();
    return sampling;
}

std::vector<uint32_t> Recency::hits(uint32_t number, const PromptBlocks& prompt, uint32_t most) {
    const Model& model = models_[number];
    const Sampling sampling = thinned(prompt.sampling);
    const size_t count = prompt.blocks_within(most);
    std::vector<uint32_t> sampled, used;  // places in the prompt, and the generation of each
    sampled.reserve(count), used.reserve(count);
    for (size_t i = 0; i < count; ++i)
        if (sampling.takes(prompt.hashes[i])) sampled.push_back(i);
    each_prefetched(sampled.size(), [&](size_t i) { table_.prefetch(prompt.hashes[sampled[i]]); },
                    [&](size_t i) { used.push_back(table_.get(prompt.hashes[sampled[i]])); });

    // A block that is held proves those before it, even if another router saw their last use.
    std::vector<size_t> held(sizes_.size());
    for (size_t start = 0, stop = 0; start < used.size(); start = stop) {
        while (stop < used.size() && used[stop] == used[start]) ++stop;
        if (used[start] == BlockTable::kAbsent) continue;
        // An engine frees a prompt from its end. The rest of the generation is taken to be half newer and half older.
        const size_t place = model.generations.find(used[start]);
        const int64_t others = model.generations.tokens(place) - int64_t((stop - start) * sampling.tokens);
        const double depth = model.generations.tokens_newer_than(place) + std::max<int64_t>(others, 0) / 2;
        for (size_t size = 0; size < sizes_.size(); ++size) {
            const double fitting = (model.capacity * sizes_[size] - depth) / sampling.tokens;
            if (fitting >= 1) held[size] = start + size_t(std::min<double>(fitting, stop - start));
        }
    }
    // A hit goes on up to the first sampled block that is not held.
    std::vector<uint32_t> tokens;
    tokens.reserve(held.size());
    for (size_t blocks : held)
        tokens.push_back(blocks == sampled.size() ? most : sampled[blocks] ? prompt.ends[sampled[blocks] - 1] : 0);
    return tokens;
}

template <class Hash, class Wanted>
void Recency::use_each(Model& model, Sampling sampling, size_t count, Hash hash, Wanted wanted) {
    Generations& generations = model.generations;
    generations.advance(std::max<int64_t>(model.capacity / kGenerationsInCapacity, 1));
    uint32_t last = BlockTable::kAbsent;
    size_t place = 0;
    const auto prefetch = [&](size_t i) {
        if (sampling.takes(hash(i))) table_.prefetch(hash(i));
    };
    each_prefetched(count, prefetch, [&](size_t i) {
        if (!sampling.takes(hash(i)) || !wanted(i)) return;
        table_.update(hash(i), [&](uint32_t old) {
            if (old != BlockTable::kAbsent) {
                if (old != last) place = generations.find(last = old);
                generations.remove(place, sampling.tokens);
            }
            generations.add(sampling.tokens);
            return generations.newest();
        });
    });
}

void Recency::use(uint32_t model, const PromptBlocks& prompt) {
    use_each(models_[model], thinned(prompt.sampling), prompt.hashes.size(), [&](size_t i) { return prompt.hashes[i]; },
             [](size_t) { return true; });
}

// These show the answers' blocks, and the prompts that other routers have sent. A move to a slower tier is no use.
void Recency::use_stored(uint32_t model, const StreamEntries& entries) {
    use_each(models_[model], thinned(entries.sampling), entries.count, [&](size_t i) { return entries.hash(i); },
             [&](size_t i) { return (entries.marks[i] & kMarkBits) == 1 || (entries.marks[i] & kMarkBits) == kLeads; });
}

}  // namespace kvbus
