// One worker's blocks: a tree by prefix, found by native hash.
#pragma once

#include <vector>

#include "table.hpp"

namespace kvbus {

using Id = uint32_t;  // 0 is no block

struct Block {
    uint64_t native;
    uint64_t state;  // of the canonical hash, after the block's tokens and its lookahead
    Id parent, child, next, previous;
    uint32_t end;      // the prefix's length in tokens
    uint32_t leading;  // children that are resumable or lead to a block that is
    uint32_t stamp;    // when it was last held or queued for expiry; 0 for an unused record
    uint16_t adapter : 15;  // a tag, to choose among the names of one native hash
    uint16_t at_fork : 1;

    // The first three pass from parent to child, and each keeps a block off the stream.
    uint16_t unplaced : 1;  // below an unnamed block, from which `state` and `end` then count
    uint16_t unscoped : 1;  // `state` counts from 0, in place of a scope's first state
    uint16_t opaque : 1;    // depends on something that a query cannot give
    uint16_t unnamed : 1;   // known by its native hash alone
    uint16_t released : 1;  // held once, and not now
    uint16_t retired : 1;   // its native hash no longer means this block
    uint16_t expired : 1;   // has left the expiry queue, and is removed once it has no children
    uint16_t dirty : 1;     // its resumability has to be worked out again
    uint16_t touched : 1;   // its entry may have changed
    uint16_t first : 1;     // published as a prompt's first block
    uint16_t tier : 3;      // the mark of the fastest tier where it is resumable, or 0
    uint16_t published : 3;

    bool hidden() const { return unplaced || unscoped || opaque; }
    bool leads() const { return tier || leading; }
};
static_assert(sizeof(Block) == 48);

// A growing array of zeroed records that never move.
template <class T>
class Column {
public:
    T& operator[](Id id) { return chunks_[id / kChunk][id % kChunk]; }
    const T& operator[](Id id) const { return chunks_[id / kChunk][id % kChunk]; }
    size_t bytes() const { return chunks_.size() * kChunk * sizeof(T); }
    void grow_to(Id id) {
        while (chunks_.size() <= id / kChunk) chunks_.emplace_back(kChunk);
    }

private:
    static constexpr size_t kChunk = 4096;
    std::vector<Pages<T>> chunks_;
};

class Tree {
public:
    Tree() { blocks_.grow_to(0); }

    Block& operator[](Id id) { return blocks_[id]; }
    const Block& operator[](Id id) const { return blocks_[id]; }
    size_t size() const { return size_; }
    Id last_id() const { return last_; }
    size_t bytes() const { return blocks_.bytes() + by_native_.bytes(); }

    void prefetch(uint64_t native) const { by_native_.prefetch(word(native, 0)); }

    // Visits every block that has this native hash. `visit` must not add, retire or remove one.
    // Gives the slot for a further one, which `add` can take if the tree does not change in between.
    template <class Visit>
    const uint64_t* each_named(uint64_t native, Visit visit) const {
        const uint64_t like = word(native, 0);
        return by_native_.scan(like, [&](uint64_t held) {
            if ((held ^ like) >> 32 == 0 && blocks_[Id(held)].native == native) visit(Id(held));
        });
    }

    template <class Visit>
    void each(Visit visit) const {
        for (Id id = 1; id <= last_; ++id)
            if (blocks_[id].stamp) visit(id);
    }

    // Visits `top` and all below it, parents first, for as long as `visit` returns true.
    template <class Visit>
    void walk(Id top, Visit visit) const {
        for (Id id = top; visit(id);) {
            if (blocks_[id].child) {
                id = blocks_[id].child;
                continue;
            }
            while (id != top && !blocks_[id].next) id = blocks_[id].parent;
            if (id == top) return;
            id = blocks_[id].next;
        }
    }

    bool needs_room(size_t blocks) const { return by_native_.crowded(blocks) || by_native_.sparse(); }
    void make_room(size_t blocks) { by_native_.fit(blocks); }

    Id add(const Block& block, const uint64_t* slot = nullptr) {
        Id id = unused_;
        if (id) unused_ = blocks_[id].next;
        else blocks_.grow_to(id = ++last_);
        blocks_[id] = block;
        if (slot) by_native_.fill(slot, word(block.native, id));
        else if (!block.retired) make_room(1), by_native_.insert(word(block.native, id));
        ++size_;
        return id;
    }

    void link(Id id, Id parent) {
        Block& block = blocks_[id];
        block.parent = parent, block.previous = block.next = 0;
        if (!parent) return;
        block.next = std::exchange(blocks_[parent].child, id);
        if (block.next) blocks_[block.next].previous = id;
    }

    void unlink(Id id) {
        const Block& block = blocks_[id];
        if (block.previous) blocks_[block.previous].next = block.next;
        else if (block.parent) blocks_[block.parent].child = block.next;
        if (block.next) blocks_[block.next].previous = block.previous;
    }

    void retire(Id id) {
        if (!blocks_[id].retired) by_native_.erase(by_native_.find(word(blocks_[id].native, id)));
        blocks_[id].retired = true;
    }

    // The block must have no children.
    void remove(Id id) {
        retire(id);
        unlink(id);
        blocks_[id] = {};
        blocks_[id].next = std::exchange(unused_, id);
        --size_;
    }

    // Numbers the blocks afresh with no gaps, which frees memory. Gives each old id's new one.
    std::vector<Id> compact() {
        Tree packed;
        std::vector<Id> moved(last_ + 1);
        each([&](Id id) { moved[id] = packed.add(blocks_[id]); });
        packed.each([&](Id id) {
            Block& block = packed[id];
            for (Id* other : {&block.parent, &block.child, &block.next, &block.previous}) *other = moved[*other];
        });
        *this = std::move(packed);
        return moved;
    }

private:
    // Native hashes need not be random: some engines' are weak, and tests count from 1.
    static uint64_t word(uint64_t native, Id id) {
        return (native ^ native >> 32) * 0x9e3779b97f4a7c15 >> 32 << 32 | id;
    }

    Column<Block> blocks_;
    Table by_native_;
    Id last_ = 0, unused_ = 0;
    size_t size_ = 0;
};

}  // namespace kvbus
