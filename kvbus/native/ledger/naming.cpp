#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

void inherit(Block& block, const Block& from) {
    block.unplaced = from.unplaced;
    block.unscoped = from.unscoped;
    block.opaque |= from.opaque;
    block.adapter = from.adapter;
}

Block origin_of(const std::optional<Scope>& scope) {
    Block origin{};
    origin.unscoped = !scope;
    if (scope) origin.state = scope->first_state, origin.adapter = scope->adapter;
    return origin;
}

}  // namespace

void Ledger::name(const Naming& naming) {
    check(naming);
    if (naming.natives.empty()) return;
    if (naming.lookahead != lookahead_) {
        if (tree_.size() && entries_.size()) refuse("the lookahead differs from that of earlier blocks");
        lookahead_ = naming.lookahead;
    }
    advance_clock();
    if (!naming.parent) return name_under(0, naming);

    parents_.clear();
    bool known = false;
    tree_.each_named(*naming.parent, [&](Id id) {
        const Block& block = tree_[id];
        known = true;
        if (!naming.scope || block.unplaced || block.unscoped || block.adapter == naming.scope->adapter)
            parents_.push_back(id);
    });
    if (!known) parents_.push_back(add_unnamed(*naming.parent));
    if (parents_.empty()) refuse("a block's adapter is not its parent's");
    if (tree_[parents_[0]].unplaced) counts_.orphans += naming.natives.size();
    for (Id parent : parents_)
        if (!lacks_tokens(parent)) name_under(parent, naming);
}

void Ledger::check(const Naming& naming) {
    const Natives& natives = naming.natives;
    if (!naming.block_size || natives.size() * naming.block_size + naming.lookahead != naming.prompt.size)
        refuse("the tokens do not fill the blocks");

    // A small set of positions finds a repeated hash in linear time.
    const int bits = 64 - __builtin_clzll(2 * natives.size() + 1);
    scratch_.assign(size_t{1} << bits, 0);
    for (size_t i = 0; i < natives.size(); ++i) {
        if (natives[i] == naming.parent) refuse("a block is its own parent");
        size_t slot = natives[i] * 0x9e3779b97f4a7c15 >> (64 - bits);
        for (; scratch_[slot]; slot = (slot + 1) & (scratch_.size() - 1))
            if (natives[scratch_[slot] - 1] == natives[i]) refuse("a store repeats a hash");
        scratch_[slot] = Id(i + 1);
        tree_.prefetch(natives[i]);
    }
}

void Ledger::name_under(Id parent, const Naming& naming) {
    const Block origin = parent ? tree_[parent] : origin_of(naming.scope);
    if (origin.end + naming.prompt.size > kLongestPrefix) refuse("a prefix is too long");
    tree_.make_room(naming.natives.size());
    just_added_.clear();
    Block block{};
    inherit(block, origin);
    block.state = origin.state, block.end = origin.end;
    size_t from = parent ? lookahead_ : 0;  // a parent's state already covers its lookahead
    for (size_t i = 0; i < naming.natives.size(); ++i) {
        const size_t to = (i + 1) * naming.block_size + lookahead_;
        block.native = naming.natives[i];
        block.state = hasher_.extend(block.state, naming.prompt, from, to);
        block.end += naming.block_size;
        block.opaque |= i >= naming.nameable;
        from = to;
        parent = place(block, parent);
        // The chain started under an unknown parent, but this block's hash may already have a place in the tree.
        // The rest of the chain then continues from that block's state and position.
        if (block.unplaced) {
            const Block& met = tree_[parent];
            inherit(block, met);
            block.state = met.state, block.end = met.end;
        }
    }
}

// Returns the block for this name: an existing one, an unnamed or unplaced one that it completes, or a new one.
Id Ledger::place(const Block& wanted, Id parent) {
    Id names[kMostNames];
    size_t count = 0;
    const uint64_t* slot = tree_.each_named(wanted.native, [&](Id id) { names[count++] = id; });
    if (!count) return just_added_.emplace_back(add(wanted, parent, slot));

    Id same = 0;
    for (size_t i = 0; i < count && !same; ++i) {
        const Block& block = tree_[names[i]];
        if (block.unnamed) return reparent(names[i], wanted, parent), names[i];
        if (block.unplaced && !wanted.unplaced) return reparent(names[i], wanted, parent), names[i];
        if (wanted.unplaced) return names[i];  // a name relative to an unknown block adds nothing
        if (block.end == wanted.end && !block.published && lacks_tokens(names[i])) {
            expect_twins();  // or the table of forks would keep the old state
            tree_[names[i]].state = wanted.state;
        }
        if (block.state == wanted.state && block.end == wanted.end && block.opaque == wanted.opaque) same = names[i];
    }
    if (same) {
        // A group with smaller blocks can show more of its ancestors.
        if (parent != tree_[same].parent) splice(same, parent);
        if (tree_[same].released) tree_[same].released = false, queue_for_expiry(same);
        return same;
    }

    // The native hash is known with other contents. Its holds then count for both blocks, unless the engine has
    // already evicted the first.
    Id twin = 0;
    for (size_t i = 0; i < count; ++i) {
        if (tree_[names[i]].released) tree_.retire(names[i]);
        else if (tree_[names[i]].end != wanted.end) refuse("a hash is stored at two depths");
        else twin = names[i];
    }
    if (twin && count == kMostNames) refuse("a hash is stored under too many names");
    const Id id = add(wanted, parent);
    if (twin)
        for (Group& group : groups_)
            for (uint8_t tier : tiers_) set_copies(id, group.cells[tier][id], group.cells[tier][twin].copies);
    return id;
}

// Gives a known block this name and parent. All below it follow.
void Ledger::reparent(Id id, const Block& wanted, Id parent) {
    if (wanted.unplaced)
        for (Id above = parent; above; above = tree_[above].parent)
            if (above == id) refuse("a block is its own ancestor");
    Block& block = tree_[id];
    const Id former = block.parent;
    if (block.leads()) count_leading(former, -1), count_leading(parent, +1);
    tree_.unlink(id);
    tree_.link(id, parent);
    if (former && tree_[former].expired) expired_.push_back(former);
    block.unnamed = false;
    if (!named_size_) named_size_ = wanted.end - tree_[parent].end;
    if (!block.unplaced || wanted.end - tree_[parent].end != named_size_) expect_twins();
    if (block.unplaced) rebase(id, wanted);
    mark_dirty(id);
}

// Gives `top` the state, length and scope of `wanted`. The hash is linear, so those below need no tokens.
void Ledger::rebase(Id top, const Block& wanted) {
    const uint64_t shift = reduce(wanted.state + kPrime - tree_[top].state);
    const uint32_t from = tree_[top].end;
    tree_.walk(top, [&](Id id) {
        Block& block = tree_[id];
        const bool is_held = held(id);
        if (is_held) count_held(block, -1);
        block.state = multiply_add(shift, hasher_.power(block.end - from), block.state);
        block.end += wanted.end - from;
        inherit(block, wanted);
        if (is_held) count_held(block, +1);
        note_root(id);
        if (id == top) look_for_twin(id);
        else if (block.next || block.previous) note_fork(id);
        mark_dirty(id);
        return true;
    });
}

void Ledger::rescope(uint64_t root, Scope scope) {
    Id found = 0;
    tree_.each_named(root, [&](Id id) {
        if (tree_[id].unscoped && !tree_[id].parent) found = id;
    });
    if (!found) return;
    Block wanted = origin_of(scope);
    wanted.end = tree_[found].end;
    wanted.state = multiply_add(scope.first_state, hasher_.power(wanted.end + lookahead_), tree_[found].state);
    rebase(found, wanted);
}

Id Ledger::add(const Block& block, Id parent, const uint64_t* slot) {
    const Id id = tree_.add(block, slot);
    tree_.link(id, parent);
    if (!block.unnamed) {
        const uint32_t size = block.end - tree_[parent].end;
        if (!named_size_) named_size_ = size;
        if (size != named_size_) expect_twins();
    }
    if (most_roots_) note_root(id);
    look_for_twin(id);
    grow_cells(id);
    queue_for_expiry(id);
    mark_dirty(id);
    return id;
}

Id Ledger::add_unnamed(uint64_t native) {
    Block block{};
    block.native = native;
    block.unnamed = block.unplaced = true;
    return add(block, 0);
}

Id Ledger::find(uint64_t native) const {
    Id found = 0;
    tree_.each_named(native, [&](Id id) {
        if (!tree_[id].unnamed) found = id;
    });
    return found;
}

}  // namespace kvbus
