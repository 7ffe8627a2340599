#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

// The name from which a prompt's first block follows.
Name origin_of(const std::optional<Scope>& scope) {
    Name origin{};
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
    if (!naming.parent) return name_under(0, naming);

    parents_.clear();
    bool known = false;
    tree_.each_named(*naming.parent, [&](Id id) {
        const Block& block = tree_[id];
        known = true;
        const bool any_adapter = !naming.scope || block.unplaced || block.unscoped;
        if (any_adapter || tree_.nearest_head(id).adapter == naming.scope->adapter) parents_.push_back(id);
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
    const int bits = 64 - __builtin_clzll(4 * natives.size() + 1);
    scratch_.assign(size_t{1} << bits, 0);
    for (size_t i = 0; i < natives.size(); ++i) {
        if (natives[i] == naming.parent) refuse("a block is its own parent");
        size_t slot = natives[i] * 0x9e3779b97f4a7c15 >> (64 - bits);
        for (; scratch_[slot]; slot = (slot + 1) & (scratch_.size() - 1))
            if (natives[scratch_[slot] - 1] == natives[i]) refuse("a store repeats a hash");
        scratch_[slot] = Id(i + 1);
    }
}

void Ledger::name_under(Id parent, const Naming& naming) {
    Name block = parent ? tree_.name(parent) : origin_of(naming.scope);
    block.unnamed = block.retired = false;
    if (block.end + naming.prompt.size > kLongestPrefix) refuse("a prefix is too long");
    tree_.make_room(naming.natives.size());
    just_added_.clear();
    size_t from = parent ? lookahead_ : 0;  // a parent's state already covers its lookahead
    each_prefetched(naming.natives.size(), [&](size_t i) { tree_.prefetch(naming.natives[i]); }, [&](size_t i) {
        const size_t to = (i + 1) * naming.block_size + lookahead_;
        block.native = naming.natives[i];
        block.state = hasher_.extend(block.state, naming.prompt, from, to);
        block.end += naming.block_size;
        block.opaque |= i >= naming.nameable;
        from = to;
        parent = place(block, parent);
        // The chain started under an unknown parent, but this block's hash may already have a place in the tree.
        // The rest of the chain then continues from that block's state and position.
        if (block.unplaced && (just_added_.empty() || parent != just_added_.back())) {
            const bool opaque = block.opaque;
            block = tree_.name(parent);
            block.opaque |= opaque;
        }
    });
}

// Returns the block for this name: an existing one, an unnamed or unplaced one that it completes, or a new one.
inline Id Ledger::place(const Name& wanted, Id parent) {
    bool known = false;
    tree_.each_named(wanted.native, [&](Id) { known = true; });
    return known ? place_among_known(wanted, parent) : just_added_.emplace_back(add(wanted, parent));
}

Id Ledger::place_among_known(const Name& wanted, Id parent) {
    Id names[kMostNames];
    size_t count = 0;
    tree_.each_named(wanted.native, [&](Id id) { names[count++] = id; });

    Id same = 0;
    for (size_t i = 0; i < count && !same; ++i) {
        const Block& block = tree_[names[i]];
        if (block.unnamed) return reparent(names[i], wanted, parent), names[i];
        if (block.unplaced && !wanted.unplaced) return reparent(names[i], wanted, parent), names[i];
        if (wanted.unplaced) return names[i];  // a name relative to an unknown block adds nothing
        if (tree_.end(names[i]) != wanted.end) continue;
        if (!block.published && lacks_tokens(names[i])) {
            expect_twins();  // or the table of forks would keep the old state
            tree_[names[i]].state = wanted.state;
        }
        if (block.state == wanted.state && block.opaque == wanted.opaque) same = names[i];
    }
    if (same) {
        // A group with smaller blocks can show more of its ancestors.
        if (parent != tree_.parent(same)) splice(same, parent);
        if (tree_[same].released) tree_[same].released = false, queue_for_expiry(same);
        return same;
    }

    // The native hash is known with other contents. Its holds then count for both blocks, unless the engine has
    // already evicted the first.
    Id twin = 0;
    for (size_t i = 0; i < count; ++i) {
        if (tree_[names[i]].released) tree_.retire(names[i]);
        else if (tree_.end(names[i]) != wanted.end) refuse("a hash is stored at two depths");
        else twin = names[i];
    }
    if (twin && count == kMostNames) refuse("a hash is stored under too many names");
    const Id id = add(wanted, parent);
    if (!twin) return id;
    tree_[id].shared = tree_[twin].shared = true;
    for (Group& group : groups_)
        for (uint8_t tier : tiers_) set_copies(id, group.cells[tier][id], group.cells[tier][twin].copies);
    return id;
}

// Gives a known block this name and parent. All below it follow.
void Ledger::reparent(Id id, const Name& wanted, Id parent) {
    if (wanted.unplaced)
        for (Id above = parent; above; above = tree_.parent(above))
            if (above == id) refuse("a block is its own ancestor");
    Block& block = tree_[id];
    const Id former = tree_.parent(id);
    if (tree_.leads(id)) count_leading(former, -1), count_leading(parent, +1);
    tree_.move(id, parent);
    if (former && tree_[former].expired) expired_.push_back(former);
    block.unnamed = false;
    if (!named_size_) named_size_ = wanted.end - tree_.end(parent);
    if (!block.unplaced || wanted.end - tree_.end(parent) != named_size_) expect_twins();
    if (block.unplaced) rebase(id, wanted);
    mark_dirty(id);
}

// Gives `top` the state, length and scope of `wanted`. The hash is linear, so those below need no tokens.
void Ledger::rebase(Id top, const Name& wanted) {
    const uint64_t shift = reduce(wanted.state + kPrime - tree_[top].state);
    const uint32_t from = tree_.end(top);
    tree_.walk(top, [&](Id id) {
        Block& block = tree_[id];
        const bool is_held = held(id);
        if (is_held) count_held(block, -1);
        block.state = multiply_add(shift, hasher_.power(tree_.end(id) - from), block.state);
        tree_.set_end(id, tree_.end(id) + wanted.end - from);
        block.unplaced = wanted.unplaced, block.unscoped = wanted.unscoped, block.opaque |= wanted.opaque;
        if (tree_.is_head(id)) tree_.set_adapter(id, wanted.adapter);
        if (is_held) count_held(block, +1);
        note_root(id);
        if (id == top) look_for_twin(id);
        else if (tree_.has_siblings(id)) note_fork(id);
        mark_dirty(id);
        return true;
    });
}

void Ledger::rescope(uint64_t root, Scope scope) {
    Id found = 0;
    tree_.each_named(root, [&](Id id) {
        if (tree_[id].unscoped && !tree_.parent(id)) found = id;
    });
    if (!found) return;
    Name wanted = origin_of(scope);
    wanted.end = tree_.end(found);
    wanted.state = multiply_add(scope.first_state, hasher_.power(wanted.end + lookahead_), tree_[found].state);
    rebase(found, wanted);
}

// Call `Tree::make_room` first.
Id Ledger::add(const Name& name, Id parent) {
    const Id id = tree_.add(name, parent);
    if (!name.unnamed) {
        const uint32_t size = name.end - tree_.end(parent);
        if (!named_size_) named_size_ = size;
        if (size != named_size_) expect_twins();
    }
    if (most_roots_) note_root(id);
    if (tree_.is_head(id)) look_for_twin(id);
    if (id % kColumnChunk == 0) grow_cells();
    queue_for_expiry(id);
    return id;
}

Id Ledger::add_unnamed(uint64_t native) {
    Name name{native};
    name.unnamed = name.unplaced = true;
    tree_.make_room(1);
    return add(name, 0);
}

Id Ledger::find(uint64_t native) const {
    Id found = 0;
    tree_.each_named(native, [&](Id id) {
        if (!tree_[id].unnamed) found = id;
    });
    return found;
}

}  // namespace kvbus
