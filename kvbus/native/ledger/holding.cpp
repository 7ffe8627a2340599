#include <numeric>

#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

constexpr uint8_t kGpu = 0;
constexpr uint64_t kLargestBlock = 1 << 24;

}  // namespace

void Ledger::group(int64_t key, Need need) {
    Group* known = find_group(key);
    if (known && known->need == need) return;
    if (!need.block_size || (need.kind == Need::kChunk && !need.span))
        refuse("a block size or a chunk size is 0");
    if (!known && groups_.size() == kMostGroups) refuse("there are more than 64 cache groups");
    uint64_t common = need.block_size;
    for (const Group& other : groups_)
        if (&other != known && common <= kLargestBlock) common = std::lcm(common, uint64_t{other.need.block_size});
    if (common > kLargestBlock) refuse("the block size is too large");

    if (known) known->need = need;
    else groups_.push_back({key, need, {}});
    if (common != block_size_) entries_.withdraw_all(tree_);  // entries now fall at other prefix lengths
    block_size_ = uint32_t(common);
    roots_ = {}, most_roots_ = 0;
    grow_cells();
    tree_.each([&](Id id) { mark_dirty(id); });
}

void Ledger::set_rules(HitRules rules) {
    if (!rules.offload_step) refuse("an offload step is 0");
    if (rules == rules_) return;
    rules_ = rules;
    grow_cells();
    tree_.each([&](Id id) { mark_dirty(id); });
}

void Ledger::hold(const Natives& natives, int64_t key, uint8_t tier, bool counted) {
    Group* group = find_group(key);
    if (!group) refuse("a store is for a cache group that has not been declared");
    use_tier(tier);
    const bool proves_ancestors = history_missing_ && tier == kGpu && group->need.kind == Need::kEvery;
    ++clock_;
    bool is_first = true;  // the first block gets a stamp of its own, which its followers share
    auto add_copy = [&](Id id) {
        Cell& cell = group->cells[tier][id];
        set_copies(id, cell, counted ? std::min<int>(cell.copies + 1, kEndless) : 1);
        if (tree_[id].unplaced) queue_for_expiry(id);
        counts_.returned += is_first && tree_[id].evicted;
        if (std::exchange(is_first, false) || tree_.is_head(id)) tree_.set_stamp(id, clock_);
    };
    auto next = just_added_.begin();  // a hold nearly always follows its naming, and then needs no look-up
    for (uint64_t native : natives) {
        if (next != just_added_.end() && tree_[*next].native == native) {
            add_copy(*next++);
            continue;
        }
        bool known = false;
        tree_.each_named(native, [&](Id id) { known = true, add_copy(id); });
        if (!known) add_copy(add_unnamed(native));
    }
    if (proves_ancestors && !natives.empty())
        tree_.each_named(natives[0], [&](Id id) { hold_ancestors(id, *group); });
}

// The engine stored this block, so it must hold all its ancestors, even if their events were lost.
void Ledger::hold_ancestors(Id id, Group& group) {
    if (tree_[id].unplaced) return;
    for (id = tree_.parent(id); id; id = tree_.parent(id)) {
        const Block& block = tree_[id];
        Cell& cell = group.cells[kGpu][id];
        if (block.retired) return;  // no event can refer to it now, so a hold would never be dropped
        if (cell.copies && !cell.shortfall && !block.dirty) return;
        if (cell.copies || tree_.end(id) % group.need.block_size) continue;
        set_copies(id, cell, 1);
        if (tree_.is_head(id)) tree_.set_stamp(id, clock_);
    }
}

template <class Change>
void Ledger::each_block(const Natives& natives, Change change) {
    // Engines evict a chain from one end, so the next block is nearly always a neighbour, and needs no look-up.
    Id last = 0;
    for (uint64_t native : natives) {
        if (const Id id = tree_.only_neighbour_named(last, native)) change(last = id);
        else tree_.each_named(native, [&](Id named) { change(last = named); });
    }
}

void Ledger::drop(const Natives& natives, int64_t key, std::optional<uint8_t> only, bool counted) {
    Group* group = find_group(key);
    if (!group) return;
    each_block(natives, [&](Id id) {
        for (uint8_t tier : tiers_) {
            Cell& cell = group->cells[tier][id];
            if (!cell.copies || only.value_or(tier) != tier) continue;
            set_copies(id, cell, counted ? cell.copies - 1 : 0);
            if (!cell.copies) tree_[id].evicted = true;
        }
    });
}

void Ledger::move(const Natives& natives, int64_t key, uint8_t to) {
    Group* group = find_group(key);
    if (!group) return;
    use_tier(to);
    each_block(natives, [&](Id id) {
        for (uint8_t tier : tiers_) {
            Cell &source = group->cells[tier][id], &target = group->cells[to][id];
            if (tier == to || !source.copies) continue;
            set_copies(id, target, std::max(source.copies, target.copies));
            set_copies(id, source, 0);
        }
    });
}

void Ledger::clear_tier(uint8_t tier) {
    if (std::find(tiers_.begin(), tiers_.end(), tier) == tiers_.end()) return;
    for (Group& group : groups_) tree_.each([&](Id id) { set_copies(id, group.cells[tier][id], 0); });
}

void Ledger::clear_adapter(uint16_t adapter, bool keep_names) {
    just_added_.clear();
    history_missing_ |= keep_names;
    tree_.walk_all([&](Id id, const Head& head) {
        if (head.adapter != adapter && !tree_[id].unplaced) return;
        // An unplaced block may be of this adapter, so it goes too. But it may not be, so that is counted.
        counts_.forgotten += tree_[id].unplaced && held(id);
        drop_all(id);
        if (!keep_names) tree_.retire(id);  // or a later store could bring the old blocks back
    });
}

void Ledger::clear() {
    // The next flush withdraws the old entries and frees their memory, so that this call takes no time. If an
    // earlier clear is still waiting for that, nothing has been published since.
    if (!cleared_) cleared_.emplace(Cleared{std::move(tree_), std::move(entries_), std::move(expiry_queue_)});
    entries_ = Entries(hasher_);
    tree_ = {}, forks_ = {}, named_size_ = 0;
    past_gpu_ = {}, roots_ = {}, most_roots_ = 0;
    for (Group& group : groups_)
        for (auto& cells : group.cells) cells = {};
    grow_cells();
    expiry_queue_ = {}, dirty_ = {}, touched_ = {}, expired_ = {}, just_added_ = {};
    counts_ = {0, counts_.orphans, 0, 0, 0, counts_.returned};
    held_when_lost_ = 0, history_missing_ = false;
}

void Ledger::lose() {
    held_when_lost_ = std::max(held_when_lost_, counts_.held);
    history_missing_ = true;
    if (counts_.held) tree_.each([&](Id id) { drop_all(id); });
}

Group* Ledger::find_group(int64_t key) {
    for (Group& group : groups_)
        if (group.key == key) return &group;
    return nullptr;
}

void Ledger::use_tier(uint8_t tier) {
    auto at = std::lower_bound(tiers_.begin(), tiers_.end(), tier);
    if (at != tiers_.end() && *at == tier) return;
    tiers_.insert(at, tier);
    grow_cells();
    tree_.each([&](Id id) { mark_dirty(id); });
}

void Ledger::grow_cells() {
    for (Group& group : groups_)
        for (uint8_t tier : tiers_) group.cells[tier].grow_to(tree_.last_id());
    if (rules_.offload_gain) past_gpu_.grow_to(tree_.last_id());
}

bool Ledger::held(Id id) const {
    for (const Group& group : groups_)
        for (uint8_t tier : tiers_)
            if (group.cells[tier][id].copies) return true;
    return false;
}

uint16_t Ledger::copies(Id id, int64_t key, uint8_t tier) {
    const Group* group = find_group(key);
    return group && std::count(tiers_.begin(), tiers_.end(), tier) ? group->cells[tier][id].copies : 0;
}

void Ledger::set_copies(Id id, Cell& cell, uint16_t copies) {
    if (!cell.copies == !copies) return void(cell.copies = copies);
    cell.copies = 0;
    const bool held_otherwise = (groups_.size() > 1 || tiers_.size() > 1) && held(id);
    cell.copies = copies;
    mark_dirty(id);
    if (held_otherwise) return;
    Block& block = tree_[id];
    count_held(block, copies ? +1 : -1);
    block.released = !copies, block.expired = false, block.to_queue = !copies || block.unplaced;
}

void Ledger::drop_all(Id id) {
    for (Group& group : groups_)
        for (uint8_t tier : tiers_) set_copies(id, group.cells[tier][id], 0);
}

void Ledger::count_held(const Block& block, int step) {
    counts_.held += step;
    if (block.unplaced) counts_.unplaced += step;
    if (block.unscoped) counts_.unscoped += step;
}

}  // namespace kvbus
