#include <queue>

#include "ledger/ledger.hpp"

namespace kvbus {

// Queues a block that is not held, or not placed. Unless that changes, it is forgotten in its turn.
void Ledger::wait(Id id) {
    tree_[id].stamp = clock_;
    tree_[id].expired = false;
    waiting_.push_back({id, clock_});
}

void Ledger::expire() {
    auto stands = [&](Ticket ticket) { return tree_[ticket.id].stamp == ticket.stamp; };
    // Most blocks are held right after they are named. Their tickets must not push older ones out.
    waiting_.erase(std::remove_if(waiting_.begin() + checked_, waiting_.end(), [&](Ticket t) { return !stands(t); }),
                   waiting_.end());

    // After a loss, names may fill the room that the holds had, until the cache is known again.
    if (counts_.held >= held_when_lost_) held_when_lost_ = 0;
    const size_t room = spare_names_ + std::max(counts_.held, held_when_lost_) / 16 +
                        (held_when_lost_ ? held_when_lost_ - counts_.held : 0);
    while (waiting_.size() > room) {
        const Ticket ticket = waiting_.front();
        waiting_.pop_front();
        if (!stands(ticket)) continue;
        Block& block = tree_[ticket.id];
        if (held(ticket.id)) {
            if (!block.unplaced) continue;
            ++counts_.forgotten;
            drop_all(ticket.id);
            waiting_.pop_back();  // dropping queued it again
        }
        block.expired = true;
        expired_.push_back(ticket.id);
    }
    checked_ = waiting_.size();
}

// Drops the oldest leaves, which are the likeliest to be gone already, to an eighth under the limit.
void Ledger::shed() {
    std::vector<uint32_t> children(tree_.last_id() + 1);
    tree_.each([&](Id id) { ++children[tree_[id].parent]; });
    std::priority_queue<std::pair<uint32_t, Id>> leaves;
    auto offer = [&](Id id) {
        if (id && !children[id]) leaves.emplace(held(id) ? clock_ - tree_[id].stamp : UINT32_MAX, id);
    };
    tree_.each(offer);
    while (counts_.held > most_held_ - most_held_ / 8) {
        const Id id = leaves.top().second, parent = tree_[id].parent;
        leaves.pop();
        counts_.forgotten += held(id);
        drop_all(id);
        --children[parent];
        offer(parent);
    }
}

void Ledger::sweep() {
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
            packed.cover(tree_.last_id());
            for (Id id = 1; id < moved.size(); ++id)
                if (moved[id]) packed[moved[id]] = group.cells[tier][id];
            group.cells[tier] = std::move(packed);
        }
    }
    for (Ticket& ticket : waiting_) ticket.id = moved[ticket.id];
}

size_t Ledger::bytes() const {
    size_t total = tree_.bytes() + entries_.bytes() + forks_.bytes() + waiting_.size() * sizeof(Ticket);
    for (const Group& group : groups_)
        for (const auto& cells : group.cells) total += cells.bytes();
    return total;
}

}  // namespace kvbus
