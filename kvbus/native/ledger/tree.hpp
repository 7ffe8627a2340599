// One worker's blocks: a tree by prefix, found by native hash.
//
// Blocks arrive in chains of hundreds, which get consecutive ids. So most blocks are *followers*: a follower's
// parent has the id before its own, it has no sibling, and its one child, if any, has the id after. It needs no
// links. Any other block is a *head*, and has a `Head` record with its links. A follower also shares the adapter
// and the stamp of the nearest head before it.
//
// A follower becomes a head whenever it needs to. Only `compact` turns heads back into followers.
#pragma once

#include <vector>

#include "ledger/column.hpp"
#include "ledger/native_table.hpp"

namespace kvbus {

// What identifies a block, apart from its parent. `Block` and `Head` explain the fields.
struct Name {
    uint64_t native, state;
    uint32_t end;
    uint16_t adapter;
    bool unplaced, unscoped, opaque, unnamed, retired;
};

class Block {
public:
    uint64_t native;
    uint64_t state;  // of the canonical hash, after the block's tokens and its lookahead

    // The first three pass from parent to child, and each keeps a block off the stream.
    bool unplaced : 1;  // below an unnamed block, from which `state` and the length then count
    bool unscoped : 1;  // `state` counts from 0, in place of a scope's first state
    bool opaque : 1;    // depends on something that a query cannot give
    bool unnamed : 1;   // known by its native hash alone
    bool released : 1;  // held once, and not now
    bool retired : 1;   // its native hash no longer means this block
    bool expired : 1;   // has left the expiry queue, and is removed once it has no children
    bool to_queue : 1;  // goes to the back of the expiry queue at the next flush

    uint8_t tier : 3;  // the mark of the fastest tier where it is resumable, or 0
    uint8_t published : 3;
    bool first : 1;    // published as a prompt's first block
    bool touched : 1;  // its entry may have changed

    uint8_t times_queued;  // how often it stands in the expiry queue. Only the last place counts

    bool dirty : 1;    // its resumability has to be worked out again
    bool at_fork : 1;  // is in the ledger's table of forks
    bool shared : 1;   // another block may have its native hash
    bool evicted : 1;  // a group has lost its last copy in some tier since the last flush

    bool hidden() const { return unplaced || unscoped || opaque; }

private:
    friend class Tree;

    bool in_use_ : 1, is_head_ : 1;
    bool has_child_ : 1, child_leads_ : 1;  // for a follower
    uint32_t number_;  // a follower's `end`, the number of a head's record, or the next unused id
};
static_assert(sizeof(Block) == 24);

struct Head {
    Id parent, child, next, previous;
    uint32_t end;      // the prefix's length in tokens
    uint32_t leading;  // children that are resumable or lead to a block that is
    uint32_t stamp;    // about when it was last held, as its followers share this
    uint16_t adapter;  // a tag, to choose among the names of one native hash
};

class Tree {
public:
    Tree();

    Block& operator[](Id id) { return blocks_[id]; }
    const Block& operator[](Id id) const { return blocks_[id]; }
    size_t size() const { return size_; }
    Id last_id() const { return last_; }
    size_t bytes() const { return blocks_.bytes() + heads_.bytes() + by_native_.bytes(); }

    bool is_head(Id id) const { return blocks_[id].is_head_; }
    Id parent(Id id) const { return is_head(id) ? record(id).parent : id - 1; }
    Id child(Id id) const { return is_head(id) ? record(id).child : blocks_[id].has_child_ ? id + 1 : 0; }
    Id next(Id id) const { return is_head(id) ? record(id).next : 0; }
    bool has_siblings(Id id) const { return is_head(id) && (record(id).next || record(id).previous); }
    uint32_t end(Id id) const { return is_head(id) ? record(id).end : blocks_[id].number_; }
    bool child_leads(Id id) const { return is_head(id) ? record(id).leading : blocks_[id].child_leads_; }
    bool leads(Id id) const { return blocks_[id].tier || child_leads(id); }
    // The record with the block's adapter and stamp. For a follower, this is a short search.
    const Head& nearest_head(Id id) const;
    Name name(Id id) const;

    void set_end(Id id, uint32_t end) { (is_head(id) ? record(id).end : blocks_[id].number_) = end; }
    // These two also apply to the block's followers.
    void set_adapter(Id id, uint16_t adapter) { make_head(id).adapter = adapter; }
    void set_stamp(Id id, uint32_t stamp) { make_head(id).stamp = stamp; }

    // One more of the block's children leads, or one fewer.
    void count_leading(Id id, int step) {
        if (is_head(id) || (step > 0 && blocks_[id].child_leads_)) make_head(id).leading += step;
        else blocks_[id].child_leads_ = step > 0;
    }

    void prefetch(uint64_t native) const { by_native_.prefetch(native); }

    // Visits every block that has this native hash. `visit` must not add, retire or remove one.
    template <class Visit>
    void each_named(uint64_t native, Visit visit) const {
        by_native_.each_candidate(native, [&](Id id) {
            if (blocks_[id].native == native) visit(id);
        });
    }

    // The parent or first child of `id`, if that is sure to be the only block with this native hash. Otherwise 0.
    Id only_neighbour_named(Id id, uint64_t native) const {
        for (const Id near : {parent(id), child(id)})
            if (near && blocks_[near].native == native && !blocks_[near].retired && !blocks_[near].shared) return near;
        return 0;
    }

    template <class Visit>
    void each(Visit visit) const {
        for (Id id = 1; id <= last_; ++id)
            if (blocks_[id].in_use_) visit(id);
    }

    // Visits `top` and all below it, parents first, for as long as `visit` returns true.
    template <class Visit>
    void walk(Id top, Visit visit) const {
        for (Id id = top; visit(id);) {
            if (const Id below = child(id)) {
                id = below;
                continue;
            }
            while (id != top && !next(id)) id = parent(id);
            if (id == top) return;
            id = next(id);
        }
    }

    // Visits every block, parents first, with the record that `nearest_head` would give.
    template <class Visit>
    void walk_all(Visit visit) const {
        const Head* head = nullptr;
        each([&](Id root) {
            if (parent(root)) return;
            walk(root, [&](Id id) {
                if (is_head(id)) head = &record(id);
                return visit(id, *head), true;
            });
        });
    }

    bool needs_room(size_t blocks) const { return by_native_.crowded(blocks) || by_native_.sparse(); }
    void make_room(size_t blocks) {
        if (needs_room(blocks)) index_natives(by_native_.size() + blocks);
    }

    // Call `make_room` first. A block with a parent has that parent's adapter.
    Id add(const Name& name, Id parent);
    void move(Id id, Id parent);
    void retire(Id id);
    // The block must have no children. Call `finish_removals` before the next `add` or search by native hash.
    void remove(Id id);
    // Takes the removed blocks out of the table of native hashes all at once, so that the cache misses overlap.
    void finish_removals();

    // Whether `compact` would free much memory: many ids are unused, or the chains have been broken up.
    bool is_worth_compacting() const;
    // Numbers the blocks afresh, chain by chain and with no gaps. Gives each old id's new one.
    std::vector<Id> compact();

private:
    static constexpr Id kLongestRun = 128;  // every such id is a head, which bounds the search in `nearest_head`

    Head& record(Id id) { return heads_[blocks_[id].number_]; }
    const Head& record(Id id) const { return heads_[blocks_[id].number_]; }
    Head& make_head(Id id) { return is_head(id) ? record(id) : promote(id); }
    Head& promote(Id id);
    Head& add_record(Id id, const Head& head);
    Id add_unindexed(const Name& name, Id parent);
    void link(Id id, Id parent);
    void unlink(Id id);
    void index_natives(size_t expected);

    Column<Block> blocks_;
    Column<Head> heads_;
    NativeTable by_native_;
    std::vector<std::pair<uint64_t, Id>> removed_;  // with their native hashes, until `finish_removals`
    Id last_ = 0, unused_ = 0;
    uint32_t last_head_ = 0, unused_head_ = 0;
    size_t size_ = 0, head_count_ = 0, heads_when_compacted_ = 0;
};

}  // namespace kvbus
