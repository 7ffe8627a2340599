// What last became of each block that the fleet has had. It is how an eviction is told from new text.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "entry.hpp"
#include "history/block_table.hpp"
#include "history/prompt_blocks.hpp"

namespace kvbus {

// A *life* numbers one epoch of one worker, and a *removal* some entries that it removed at about the same time.
// A block's fate is told by the life that stored it last.
class BlockFates {
public:
    // As `kvbus.analytics.causes.history.Fate`.
    enum Fate : uint32_t { kOtherScope, kSent, kHeld, kHeldWithoutState, kRemovedSince };
    using Run = std::tuple<uint32_t, uint32_t, uint32_t>;  // its end in tokens, its fate, and its life or removal

    explicit BlockFates(size_t most_blocks) : table_(most_blocks) {}

    void note_entries(const StreamEntries& entries, uint32_t life, uint32_t removal) {
        each_prefetched(entries.count, [&](size_t i) { table_.prefetch(entries.hash(i)); }, [&](size_t i) {
            if (!entries.sampling.takes(entries.hash(i))) return;
            const uint8_t mark = entries.marks[i] & kMarkBits;
            table_.update(entries.hash(i), [&](uint32_t old) {
                if (mark) return value(mark == kLeads ? kHeldWithoutState : kHeld, life);
                const bool another_holds = old >> kFateBits != life && is_held(old);
                return another_holds ? old : value(kRemovedSince, removal);
            });
        });
    }

    // Notes the blocks after `start` tokens. The stream says more than a request does, so a fate from there stays.
    void note_prompt(const PromptBlocks& prompt, uint32_t start, bool in_other_scope) {
        const size_t skipped = prompt.blocks_within(start);
        const uint64_t* hashes = prompt.hashes.data() + skipped;
        each_prefetched(prompt.hashes.size() - skipped, [&](size_t i) { table_.prefetch(hashes[i]); }, [&](size_t i) {
            table_.update(hashes[i], [&](uint32_t old) {
                const bool is_known = old != BlockTable::kAbsent && old != kOtherScope;
                return is_known ? old : uint32_t(in_other_scope ? kOtherScope : kSent);
            });
        });
    }

    // The fates of the blocks after `start` tokens, for as far as any is known. A block that has been forgotten
    // shares the fate of the next.
    std::vector<Run> recall(const PromptBlocks& prompt, uint32_t start) {
        std::vector<Run> runs;
        const size_t count = prompt.hashes.size();
        size_t i = prompt.blocks_within(start);
        for (size_t ahead = i; ahead < std::min(i + kLongestGap, count); ++ahead) table_.prefetch(prompt.hashes[ahead]);
        for (uint32_t last = BlockTable::kAbsent, gap = 0; i < count && gap < kLongestGap; ++i) {
            if (i + kLongestGap < count && !gap) table_.prefetch(prompt.hashes[i + kLongestGap]);
            const uint32_t found = table_.get(prompt.hashes[i]);
            gap = found == BlockTable::kAbsent ? gap + 1 : 0;
            if (gap) continue;
            if (found == last) runs.pop_back();
            runs.emplace_back(prompt.ends[i], found & kFateMask, found >> kFateBits);
            last = found;
        }
        return runs;
    }

    size_t bytes() const { return table_.bytes(); }

private:
    static constexpr uint32_t kFateBits = 3, kFateMask = 7, kLongestGap = 16;

    static uint32_t value(Fate fate, uint32_t life) { return life << kFateBits | fate; }
    static bool is_held(uint32_t value) {
        return (value & kFateMask) == kHeld || (value & kFateMask) == kHeldWithoutState;
    }

    BlockTable table_;
};

}  // namespace kvbus
