#include <queue>

#include "ledger/ledger.hpp"

namespace kvbus {

// Queues a block that is not held, or not placed. Unless that changes, it expires on reaching the front.
void Ledger::queue_for_expiry(Id id) {
    tree_[id].to_queue = true, tree_[id].expired = false;
    mark_dirty(id);
}

void Ledger::expire() {
    // Most blocks are held right after they are named. They join the queue only now, so as not to push others out.
    for (Id id : dirty_) {
        Block& block = tree_[id];
        block.evicted = false;
        if (!block.to_queue) continue;
        block.to_queue = false;
        if (block.times_queued < UINT8_MAX) ++block.times_queued, expiry_queue_.push_back(id);
    }

    // A loss releases every block at once. The queue grows to keep their names until as many are held again.
    if (counts_.held >= held_when_lost_) held_when_lost_ = 0;
    const size_t room = spare_names_ + std::max(counts_.held, held_when_lost_) / 16 +
                        (held_when_lost_ ? held_when_lost_ - counts_.held : 0);
    while (expiry_queue_.size() > room) {
        const Id id = expiry_queue_.front();
        expiry_queue_.pop_front();
        Block& block = tree_[id];
        if (--block.times_queued) continue;
        if (held(id)) {
            if (!block.unplaced) continue;
            ++counts_.forgotten;
            drop_all(id);
            block.to_queue = false;
        }
        block.expired = true;
        expired_.push_back(id);
    }
}

// Drops the oldest leaves, which are the likeliest to be gone already, to an eighth under the limit.
void Ledger::drop_oldest_leaves() {
    std::vector<uint32_t> children(tree_.last_id() + 1);
    tree_.each([&](Id id) { ++children[tree_.parent(id)]; });
    std::priority_queue<std::pair<uint32_t, Id>> leaves;
    auto push_if_leaf = [&](Id id) {
        if (id && !children[id]) leaves.emplace(held(id) ? clock_ - tree_.nearest_head(id).stamp : UINT32_MAX, id);
    };
    tree_.each(push_if_leaf);
    while (counts_.held > most_held_ - most_held_ / 8) {
        const Id id = leaves.top().second, parent = tree_.parent(id);
        leaves.pop();
        counts_.forgotten += held(id);
        drop_all(id);
        --children[parent];
        push_if_leaf(parent);
    }
}

void Ledger::remove_expired() {
    for (Id id : expired_) {
        while (id && tree_[id].expired && !tree_.child(id)) {
            const Id parent = tree_.parent(id);
            forget_fork(id);
            tree_.remove(id);
            id = parent;
        }
    }
    tree_.finish_removals();
}

void Ledger::compact() {
    const std::vector<Id> moved = tree_.compact();
    for (Group& group : groups_) {
        for (uint8_t tier : tiers_) {
            Column<Cell> packed;
            packed.grow_to(tree_.last_id());
            for (Id id = 1; id < moved.size(); ++id)
                if (moved[id]) packed[moved[id]] = group.cells[tier][id];
            group.cells[tier] = std::move(packed);
        }
    }
    Column<uint32_t> past_gpu;
    if (rules_.offload_gain) {
        past_gpu.grow_to(tree_.last_id());
        for (Id id = 1; id < moved.size(); ++id)
            if (moved[id]) past_gpu[moved[id]] = past_gpu_[id];
    }
    past_gpu_ = std::move(past_gpu);
    for (Id& id : expiry_queue_) id = moved[id];
}

size_t Ledger::bytes() const {
    size_t total = tree_.bytes() + entries_.bytes() + forks_.bytes() + past_gpu_.bytes() +
                   expiry_queue_.size() * sizeof(Id);
    for (const Group& group : groups_)
        for (const auto& cells : group.cells) total += cells.bytes();
    return total;
}

}  // namespace kvbus
