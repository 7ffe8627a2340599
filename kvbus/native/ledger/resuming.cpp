#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

constexpr size_t kPrefetchAhead = 16, kQuickToCompact = 1 << 16;

// One huge batch must not pin its working memory for good.
void reset(std::vector<Id>& ids) {
    ids.clear();
    if (ids.capacity() > 1 << 14) ids.shrink_to_fit();
}

}  // namespace

Changes Ledger::flush() {
    const bool was_due = tree_.is_worth_compacting(), grows = tree_.needs_room(headroom());
    if (counts_.held > most_held_) drop_oldest_leaves();
    expire();
    evaluate_dirty();
    publish();
    remove_expired();
    for (auto* ids : {&dirty_, &touched_, &expired_, &scratch_, &just_added_}) reset(*ids);
    // If this flush is what made compacting worthwhile, the caller took it for a short one. So the next one compacts.
    if (tree_.is_worth_compacting() && (was_due || tree_.size() < kQuickToCompact)) compact();
    if (grows) tree_.make_room(headroom());
    if (!cleared_) return entries_.take_changes();

    cleared_->entries.withdraw_all(cleared_->tree);
    Changes all = cleared_->entries.take_changes();
    cleared_.reset();
    const Changes later = entries_.take_changes();
    all.hashes.insert(all.hashes.end(), later.hashes.begin(), later.hashes.end());
    all.marks.insert(all.marks.end(), later.marks.begin(), later.marks.end());
    return all;
}

size_t Ledger::flush_cost() const {
    const bool visits_all = counts_.held > most_held_ || tree_.is_worth_compacting() || tree_.needs_room(headroom());
    return (visits_all ? tree_.last_id() : dirty_.size()) + (cleared_ ? cleared_->tree.last_id() : 0);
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
        for (Id id = start; id && tree_[id].dirty; id = tree_.parent(id)) tree_[id].dirty = false, stack.push_back(id);
        while (!stack.empty()) {
            const Id id = stack.back();
            stack.pop_back();
            if (!evaluate(id)) continue;
            // A dirty child has its own turn to come, and so has the one on top of the stack.
            const Id queued = stack.empty() ? 0 : stack.back();
            for (Id child = tree_.child(id); child; child = tree_.next(child))
                if (!tree_[child].dirty && child != queued) stack.push_back(child);
        }
    }
}

// Works out the block's shortfalls in one tier from its parent's. Returns whether every group is satisfied.
inline bool Ledger::update_shortfalls(const Step& step, uint8_t tier, bool gpu_resumes, bool& changed) {
    const Id id = step.id;
    const bool hidden = tree_[id].hidden();
    // An offload tier that is used alone takes over where the GPU's hit ends, and gets no help from it after that.
    const bool alone = tier && rules_.offload_alone;
    bool satisfied = true;
    for (Group& group : groups_) {
        Column<Cell>& cells = group.cells[tier];
        bool present = cells[id].copies;
        for (size_t faster = alone; tiers_[faster] != tier; ++faster) present |= group.cells[tiers_[faster]][id].copies;
        uint16_t shortfall = hidden ? kEndless : 0;
        if (!hidden && !(alone && gpu_resumes))
            shortfall = group.need.step(cells[step.parent].shortfall, step.start, step.end, present);
        changed |= std::exchange(cells[id].shortfall, shortfall) != shortfall;
        satisfied &= !shortfall;
    }
    return satisfied;
}

// Works out the fastest tier from which the block is resumable. Returns whether its children may be affected.
bool Ledger::evaluate(Id id) {
    Block& block = tree_[id];
    const Id parent = tree_.parent(id);
    const Step step{id, parent, tree_.end(parent), tree_.end(id)};
    bool changed = false;
    const bool is_boundary = block_size_ && step.end % block_size_ == 0 && held(id);
    const bool gpu_resumes = update_shortfalls(step, 0, false, changed) && is_boundary;
    uint8_t mark = gpu_resumes;
    if (tiers_.size() > 1) {
        bool loads = is_boundary && step.end % rules_.offload_step == 0;
        if (rules_.offload_gain) {
            const uint32_t past = gpu_resumes ? 0 : past_gpu_[parent] + step.end - step.start;
            const uint32_t gain = std::min(past, rules_.offload_gain);
            changed |= std::exchange(past_gpu_[id], gain) != gain;
            loads &= gain == rules_.offload_gain;
        }
        for (size_t i = 1; i < tiers_.size(); ++i)
            if (update_shortfalls(step, tiers_[i], gpu_resumes, changed) && loads && !mark) mark = tiers_[i] + 1;
    }
    if (step.end <= rules_.minimum_hit) mark = 0;

    if (!block.tier != !mark && !tree_.child_leads(id)) count_leading(parent, mark ? +1 : -1);
    block.tier = mark;
    touch(id);
    return changed;
}

// Records that one more of the block's children (or one fewer) is resumable or has a resumable descendant.
void Ledger::count_leading(Id id, int step) {
    for (; id; id = tree_.parent(id)) {
        const bool led = tree_.leads(id);
        tree_.count_leading(id, step);
        if (tree_.leads(id) == led) return;
        touch(id);
    }
}

void Ledger::publish() {
    entries_.expect_changes(touched_.size());
    for (size_t i = 0; i < touched_.size(); ++i) {
        if (entries_.expects_twins() && i + kPrefetchAhead < touched_.size())
            entries_.prefetch(tree_[touched_[i + kPrefetchAhead]].state);
        const Id id = touched_[i];
        Block& block = tree_[id];
        block.touched = false;
        uint8_t mark = block.tier;
        if (!mark && tree_.child_leads(id) && tree_.end(id) % block_size_ == 0) mark = kLeads;
        if (mark == block.published) continue;
        block.first = tree_.end(id) == block_size_;
        entries_.change(block.state, block.first, block.published, mark);
        block.published = mark;
    }
}

}  // namespace kvbus
