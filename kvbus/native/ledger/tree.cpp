#include "ledger/tree.hpp"

namespace kvbus {

// Block 0 stands for the start of a prompt. Its record is all zeros, and stays so.
Tree::Tree() {
    blocks_.grow_to(0), heads_.grow_to(0);
    blocks_[0].is_head_ = true;
}

const Head& Tree::nearest_head(Id id) const {
    while (!is_head(id)) --id;
    return record(id);
}

Name Tree::name(Id id) const {
    const Block& b = blocks_[id];
    const uint16_t adapter = nearest_head(id).adapter;
    return {b.native, b.state, end(id), adapter, b.unplaced, b.unscoped, b.opaque, b.unnamed, b.retired};
}

Head& Tree::promote(Id id) {
    const Head& shared = nearest_head(id);
    return add_record(id, {id - 1, child(id), 0, 0, end(id), child_leads(id), shared.stamp, shared.adapter});
}

Head& Tree::add_record(Id id, const Head& head) {
    uint32_t number = unused_head_;
    if (number) unused_head_ = heads_[number].next;
    else heads_.grow_to(last_head_ + 1), number = ++last_head_;
    blocks_[id].is_head_ = true, blocks_[id].number_ = number;
    ++head_count_;
    return heads_[number] = head;
}

Id Tree::add(const Name& name, Id parent) {
    const Id id = add_unindexed(name, parent);
    if (!name.retired) by_native_.insert(name.native, id);
    return id;
}

inline Id Tree::add_unindexed(const Name& name, Id parent) {
    // A chain is removed from its tail, so the list of unused ids gives them back in ascending order.
    Id id = unused_;
    if (id) unused_ = blocks_[id].number_;
    else blocks_.grow_to(last_ + 1), id = ++last_;
    Block& block = blocks_[id];  // all zeros, but for the next unused id
    block.native = name.native, block.state = name.state, block.number_ = name.end, block.in_use_ = true;
    block.unplaced = name.unplaced, block.unscoped = name.unscoped, block.opaque = name.opaque;
    block.unnamed = name.unnamed, block.retired = name.retired;
    ++size_;
    if (!parent || id != parent + 1 || child(parent) || id % kLongestRun == 0) {
        add_record(id, {0, 0, 0, 0, name.end, 0, nearest_head(parent).stamp, name.adapter});
        link(id, parent);
    } else if (is_head(parent)) {
        record(parent).child = id;
    } else {
        blocks_[parent].has_child_ = true;
    }
    return id;
}

void Tree::move(Id id, Id parent) {
    make_head(id);
    unlink(id);
    link(id, parent);
}

// The block is a head.
void Tree::link(Id id, Id parent) {
    Head& head = record(id);
    head.parent = parent, head.previous = head.next = 0;
    if (!parent) return;
    if (!is_head(parent) && !child(parent) && id == parent + 1) return void(blocks_[parent].has_child_ = true);
    head.next = std::exchange(make_head(parent).child, id);
    if (head.next) make_head(head.next).previous = id;
}

void Tree::unlink(Id id) {
    const Id above = parent(id), after = next(id), before = is_head(id) ? record(id).previous : 0;
    if (after) record(after).previous = before;
    if (before) record(before).next = after;
    else if (!is_head(above)) blocks_[above].has_child_ = false;
    else if (above) record(above).child = after;
}

void Tree::retire(Id id) {
    if (!blocks_[id].retired) by_native_.erase(blocks_[id].native, id);
    blocks_[id].retired = true;
}

void Tree::remove(Id id) {
    if (!blocks_[id].retired) removed_.emplace_back(blocks_[id].native, id);
    unlink(id);
    if (is_head(id)) record(id).next = std::exchange(unused_head_, blocks_[id].number_), --head_count_;
    blocks_[id] = {};
    blocks_[id].number_ = std::exchange(unused_, id);
    --size_;
}

void Tree::finish_removals() {
    const auto removed = std::exchange(removed_, {});
    each_prefetched(removed.size(), [&](size_t i) { prefetch(removed[i].first); },
                    [&](size_t i) { by_native_.erase(removed[i].first, removed[i].second); });
}

void Tree::index_natives(size_t expected) {
    by_native_ = NativeTable(expected);
    each_prefetched(last_ + size_t{1}, [&](Id id) { prefetch(blocks_[id].native); }, [&](Id id) {
        if (blocks_[id].in_use_ && !blocks_[id].retired) by_native_.insert(blocks_[id].native, id);
    });
}

bool Tree::is_worth_compacting() const {
    constexpr size_t kTooFew = 4096;
    return (last_ > kTooFew && size_ < last_ / 4) || head_count_ > heads_when_compacted_ + size_ / 8 + kTooFew;
}

std::vector<Id> Tree::compact() {
    Tree packed;
    std::vector<Id> moved(last_ + 1);
    walk_all([&](Id id, const Head& shared) {
        const Block& old = blocks_[id];
        const Id to = moved[id] = packed.add_unindexed({0, 0, end(id), shared.adapter}, moved[parent(id)]);
        // A chain's end keeps its own stamp, as that decides which chains a full ledger drops first.
        if (!child(id) || packed.is_head(to)) packed.set_stamp(to, shared.stamp);
        if (is_head(id) && packed.nearest_head(to).adapter != shared.adapter) packed.set_adapter(to, shared.adapter);
        Block& block = packed[to];
        const Block links = std::exchange(block, old);
        block.is_head_ = links.is_head_, block.number_ = links.number_;
        block.has_child_ = block.child_leads_ = false;
        if (leads(id) && parent(id)) packed.count_leading(moved[parent(id)], +1);
    });
    packed.index_natives(size_ + size_ / 16);
    packed.heads_when_compacted_ = packed.head_count_;
    *this = std::move(packed);
    return moved;
}

}  // namespace kvbus
