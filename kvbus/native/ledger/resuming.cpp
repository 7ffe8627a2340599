#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

constexpr size_t kPrefetchAhead = 16;

// One huge batch must not pin its working memory for good.
void reset(std::vector<Id>& ids) {
    ids.clear();
    if (ids.capacity() > 1 << 14) ids.shrink_to_fit();
}

}  // namespace

Changes Ledger::flush() {
    if (counts_.held > most_held_) drop_oldest_leaves();
    expire();
    evaluate_dirty();
    publish();
    remove_expired();
    for (auto* ids : {&dirty_, &touched_, &expired_, &scratch_, &just_added_}) reset(*ids);
    if (tree_.last_id() > 4096 && tree_.size() < tree_.last_id() / 4) compact();
    return entries_.take_changes();
}

void Ledger::mark_dirty(Id id) {
    if (!tree_[id].dirty) tree_[id].dirty = true, dirty_.push_back(id);
}

void Ledger::touch(Id id) {
    if (!tree_[id].touched) tree_[id].touched = true, touched_.push_back(id);
}

// Evaluates dirty blocks, parents first, and the children of each block that changes.
void Ledger::evaluate_dirty() {
    std::vector<Id>& stack = scratch_;
    stack.clear();
    for (Id start : dirty_) {
        for (Id id = start; id && tree_[id].dirty; id = tree_[id].parent) tree_[id].dirty = false, stack.push_back(id);
        while (!stack.empty()) {
            const Id id = stack.back();
            stack.pop_back();
            if (!evaluate(id)) continue;
            // A dirty child has its own turn to come, and so has the one on top of the stack.
            const Id queued = stack.empty() ? 0 : stack.back();
            for (Id child = tree_[id].child; child; child = tree_[child].next)
                if (!tree_[child].dirty && child != queued) stack.push_back(child);
        }
    }
}

// Works out the block's shortfalls and tier from its parent's. Returns whether a shortfall changed.
bool Ledger::evaluate(Id id) {
    Block& block = tree_[id];
    const uint32_t start = tree_[block.parent].end;  // record 0 stands for the start of a prompt
    bool changed = false;
    unsigned lacking = 0;  // a bit for each tier
    for (Group& group : groups_) {
        bool present = false;
        for (uint8_t tier : tiers_) {
            Column<Cell>& cells = group.cells[tier];
            present |= cells[id].copies > 0;
            const uint16_t shortfall =
                block.hidden() ? kEndless : group.need.step(cells[block.parent].shortfall, start, block.end, present);
            changed |= std::exchange(cells[id].shortfall, shortfall) != shortfall;
            lacking |= unsigned{shortfall != 0} << tier;
        }
    }

    uint8_t mark = 0;
    if (block_size_ && block.end % block_size_ == 0 && held(id))
        for (uint8_t tier : tiers_)
            if (!mark && !(lacking >> tier & 1)) mark = tier + 1;
    const bool led = block.leads();
    block.tier = mark;
    if (block.leads() != led) count_leading(block.parent, led ? -1 : +1);
    touch(id);
    return changed;
}

// Records that one more of the block's children (or one fewer) is resumable or has a resumable descendant.
void Ledger::count_leading(Id id, int step) {
    for (; id; id = tree_[id].parent) {
        Block& block = tree_[id];
        const bool led = block.leads();
        block.leading += step;
        if (block.leads() == led) return;
        touch(id);
    }
}

void Ledger::publish() {
    for (size_t i = 0; i < touched_.size(); ++i) {
        if (entries_.expects_twins() && i + kPrefetchAhead < touched_.size())
            entries_.prefetch(tree_[touched_[i + kPrefetchAhead]].state);
        Block& block = tree_[touched_[i]];
        block.touched = false;
        uint8_t mark = block.tier;
        if (!mark && block.leading && block.end % block_size_ == 0) mark = kLeads;
        if (mark == block.published) continue;
        block.first = block.end == block_size_;
        entries_.change(block.state, block.first, block.published, mark);
        block.published = mark;
    }
}

void Ledger::withdraw_all() {
    tree_.each([&](Id id) {
        Block& block = tree_[id];
        if (block.published) entries_.change(block.state, block.first, block.published, kRemoved);
        block.published = kRemoved;
    });
}

}  // namespace kvbus
