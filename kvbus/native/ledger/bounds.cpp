#include <queue>

#include "ledger/ledger.hpp"

namespace kvbus {

// Queues a block that is not held, or not placed. Unless that changes, it expires on reaching the front.
void Ledger::queue_for_expiry(Id id) {
    tree_[id].stamp = clock_;
    tree_[id].expired = false;
    expiry_queue_.push_back({id, clock_});
}

void Ledger::expire() {
    auto is_current = [&](QueuedBlock queued) { return tree_[queued.id].stamp == queued.stamp; };
    // Most blocks are held right after they are named. Their places must not push older blocks out.
    expiry_queue_.erase(std::remove_if(expiry_queue_.begin() + checked_, expiry_queue_.end(),
                                       [&](QueuedBlock queued) { return !is_current(queued); }),
                        expiry_queue_.end());

    // A loss releases every block at once. The queue grows to keep their names until as many are held again.
    if (counts_.held >= held_when_lost_) held_when_lost_ = 0;
    const size_t room = spare_names_ + std::max(counts_.held, held_when_lost_) / 16 +
                        (held_when_lost_ ? held_when_lost_ - counts_.held : 0);
    while (expiry_queue_.size() > room) {
        const QueuedBlock queued = expiry_queue_.front();
        expiry_queue_.pop_front();
        if (!is_current(queued)) continue;
        Block& block = tree_[queued.id];
        if (held(queued.id)) {
            if (!block.unplaced) continue;
            ++counts_.forgotten;
            drop_all(queued.id);
            expiry_queue_.pop_back();  // dropping queued it again
        }
        block.expired = true;
        expired_.push_back(queued.id);
    }
    checked_ = expiry_queue_.size();
}

// Drops the oldest leaves, which are the likeliest to be gone already, to an eighth under the limit.
void Ledger::drop_oldest_leaves() {
    std::vector<uint32_t> children(tree_.last_id() + 1);
    tree_.each([&](Id id) { ++children[tree_[id].parent]; });
    std::priority_queue<std::pair<uint32_t, Id>> leaves;
    auto push_if_leaf = [&](Id id) {
        if (id && !children[id]) leaves.emplace(held(id) ? clock_ - tree_[id].stamp : UINT32_MAX, id);
    };
    tree_.each(push_if_leaf);
    while (counts_.held > most_held_ - most_held_ / 8) {
        const Id id = leaves.top().second, parent = tree_[id].parent;
        leaves.pop();
        counts_.forgotten += held(id);
        drop_all(id);
        --children[parent];
        push_if_leaf(parent);
    }
}

void Ledger::remove_expired() {
    for (Id id : expired_) tree_.prefetch(tree_[id].native);
    for (Id id : expired_) {
        while (id && tree_[id].expired && !tree_[id].child) {
            const Id parent = tree_[id].parent;
            forget_fork(id);
            tree_.remove(id);
            id = parent;
        }
    }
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
    for (QueuedBlock& queued : expiry_queue_) queued.id = moved[queued.id];
}

size_t Ledger::bytes() const {
    size_t total = tree_.bytes() + entries_.bytes() + forks_.bytes() + past_gpu_.bytes() +
                   expiry_queue_.size() * sizeof(QueuedBlock);
    for (const Group& group : groups_)
        for (const auto& cells : group.cells) total += cells.bytes();
    return total;
}

}  // namespace kvbus
