// Puts the small blocks of one cache group between the larger ones of another, and finds blocks by their tokens.

#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

// A block that was placed without its tokens has no true state. It gets this one, by which it is recognized.
uint64_t stand_in_state(uint64_t native) { return reduce(native * 0x9e3779b97f4a7c15); }

}  // namespace

bool Ledger::lacks_tokens(Id id) const {
    return tree_[id].state && tree_[id].state == stand_in_state(tree_[id].native);
}

// An unknown hash ends one block before the next hash in the list. Such a block is never published, because it
// does not end on a boundary of every group, so the ledger needs only its position.
void Ledger::count_back(const Natives& natives, uint32_t block_size) {
    if (!block_size || !block_size_) refuse("a block size is 0, or no group has been declared");
    just_added_.clear();
    Id next = 0;
    for (size_t i = natives.size(); i--;) {
        Id id = 0;
        tree_.each_named(natives[i], [&](Id named) { id = named; });
        if (!id || tree_[id].unplaced) id = next ? place_before(next, id, natives[i], block_size) : 0;
        if (id && next && tree_.end(id) < tree_.end(next)) splice(next, id);
        next = id;
    }
}

// `id` is the unplaced block with this hash, if there is one. Returns 0 if no such block can stand there.
Id Ledger::place_before(Id next, Id id, uint64_t native, uint32_t block_size) {
    if (tree_.end(next) <= block_size) return 0;
    Name wanted{};
    wanted.native = native, wanted.state = stand_in_state(native), wanted.end = tree_.end(next) - block_size;
    Id parent = tree_.parent(next);
    while (tree_.end(parent) > wanted.end) parent = tree_.parent(parent);
    if (tree_.end(parent) == wanted.end || wanted.end % block_size_ == 0) return 0;
    wanted.unscoped = tree_[next].unscoped, wanted.opaque = tree_[parent].opaque;
    wanted.adapter = tree_.nearest_head(next).adapter;
    expect_twins();
    if (!id) return tree_.make_room(1), add(wanted, parent);
    reparent(id, wanted, parent);
    return id;
}

// Makes `ancestor` an ancestor of `id`. Both are placed and lie on one prefix, but groups with different block
// sizes may have named different blocks between them, so the two chains of parents are merged by length.
void Ledger::splice(Id id, Id ancestor) {
    for (Id one = tree_.parent(id), other = ancestor; one != other;) {
        if (tree_.end(one) == tree_.end(other)) return;  // they are different prefixes after all
        Id& longer = tree_.end(one) > tree_.end(other) ? one : other;
        longer = tree_.parent(longer);
    }
    for (Id parent; (parent = tree_.parent(id)) != ancestor;) {
        if (tree_.end(parent) > tree_.end(ancestor)) {
            id = parent;
        } else {
            reparent(id, tree_.name(id), ancestor);
            id = std::exchange(ancestor, parent);
        }
    }
}

// A first block, either of the tree or of the groups' common block size.
bool Ledger::is_root(Id id) const { return !tree_[id].hidden() && (!tree_.parent(id) || tree_.end(id) == block_size_); }

// First blocks have no common parent to search under. Most workers never search, so the table of them is built on
// first use. Its entries are checked when they are read, and it is rebuilt once it may be half stale.
void Ledger::list_roots() {
    roots_.clear();
    tree_.each([&](Id id) {
        if (is_root(id)) roots_.emplace(tree_[id].state, tree_[id].native);
    });
    most_roots_ = 2 * roots_.size() + tree_.size() / 16 + 1024;
}

void Ledger::note_root(Id id) {
    if (!most_roots_ || !is_root(id)) return;
    if (roots_.size() >= most_roots_) list_roots();
    roots_.emplace(tree_[id].state, tree_[id].native);
}

Natives Ledger::find_by_tokens(std::optional<uint64_t> parent, std::optional<Scope> scope, const Prompt& prompt) {
    if (prompt.size <= lookahead_) return {};
    const size_t length = prompt.size - lookahead_;
    std::vector<Id> stack;  // blocks that the prompt goes through
    uint32_t start = 0;
    if (parent) {
        if (const Id id = find(*parent); id && !tree_[id].hidden()) stack.push_back(id), start = tree_.end(id);
    } else if (scope) {
        if (!most_roots_) list_roots();
        // A first block has the size of the whole prompt here, or of one group's blocks.
        std::set<size_t> sizes{length};
        for (const Group& group : groups_) sizes.insert(std::min<size_t>(group.need.block_size, length));
        for (size_t size : sizes) {
            const uint64_t state = hasher_.extend(scope->first_state, prompt, 0, size + lookahead_);
            for (auto root = roots_.lower_bound({state, 0}); root != roots_.end() && root->first == state; ++root)
                tree_.each_named(root->second, [&](Id id) {
                    if (tree_[id].state == state && tree_.end(id) == size && !tree_[id].hidden()) stack.push_back(id);
                });
        }
    }

    std::set<uint64_t> found;
    while (!stack.empty()) {
        const Id id = stack.back();
        const Block& block = tree_[id];
        stack.pop_back();
        const size_t from = tree_.end(id) - start;
        if (from == length) found.insert(block.native);
        size_t hashed_to = from;
        uint64_t state = 0;
        for (Id child = tree_.child(id); child && from < length; child = tree_.next(child)) {
            const size_t to = tree_.end(child) - start;
            if (to > length || tree_[child].hidden() || tree_[child].retired) continue;
            if (std::exchange(hashed_to, to) != to)
                state = hasher_.extend(block.state, prompt, from + lookahead_, to + lookahead_);
            if (tree_[child].state == state) stack.push_back(child);
        }
    }
    return {found.begin(), found.end()};
}

}  // namespace kvbus
