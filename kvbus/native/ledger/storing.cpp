// A ledger's names and holds as bytes, for a checkpoint. All else is worked out again on loading.
//
// Little-endian, with no padding:
//   u32 lookahead, u8 history missing, u64 most held, u64 forgotten, u64 held when lost, u8 tiers in use (bits)
//   u32 groups, each: i64 key, u8 kind, u32 block size, u32 span, u32 sink
//   u32 blocks, parents first, each: u64 native, u64 state, u32 parent (from 1), u32 end, u32 age,
//                                    u16 adapter, u8 flags, and u16 copies for each group and tier in use
#include <cstring>

#include "ledger/ledger.hpp"

namespace kvbus {
namespace {

enum Flag : uint8_t { kUnscoped = 1, kOpaque = 2, kUnnamed = 4, kReleased = 8, kRetired = 16 };

constexpr size_t kLeastBlockBytes = 31;

void require(bool holds) {
    if (!holds) refuse("the saved ledger is damaged");
}

template <class... T>
void put(std::vector<uint8_t>& out, T... values) {
    size_t at = out.size();
    out.resize(at + (sizeof(T) + ...));
    ((std::memcpy(&out[at], &values, sizeof(T)), at += sizeof(T)), ...);
}

struct Input {
    const uint8_t *at, *end;

    template <class T>
    T take() {
        require(size_t(end - at) >= sizeof(T));
        T value;
        std::memcpy(&value, at, sizeof(T));
        at += sizeof(T);
        return value;
    }
};

}  // namespace

std::vector<uint8_t> Ledger::save() const {
    std::vector<uint8_t> out;
    out.reserve(4096 + tree_.size() * (kLeastBlockBytes + 2 * groups_.size() * tiers_.size()));
    uint8_t tiers = 0;
    for (uint8_t tier : tiers_) tiers |= 1 << tier;
    put(out, lookahead_, uint8_t{history_missing_}, uint64_t{most_held_}, uint64_t{counts_.forgotten},
        uint64_t{held_when_lost_}, tiers, uint32_t(groups_.size()));
    for (const Group& g : groups_) put(out, g.key, uint8_t{g.need.kind}, g.need.block_size, g.need.span, g.need.sink);

    put(out, uint32_t(tree_.size()));
    std::vector<Id> numbers(tree_.last_id() + 1);
    Id written = 0;
    tree_.walk_all([&](Id id, const Head& head) {
        const Block& b = tree_[id];
        numbers[id] = ++written;
        const uint8_t flags = b.unscoped * kUnscoped | b.opaque * kOpaque | b.unnamed * kUnnamed |
                              b.released * kReleased | b.retired * kRetired;
        put(out, b.native, b.state, numbers[tree_.parent(id)], tree_.end(id), clock_ - head.stamp, head.adapter, flags);
        for (const Group& group : groups_)
            for (uint8_t tier : tiers_) put(out, group.cells[tier][id].copies);
    });
    return out;
}

void Ledger::load(const uint8_t* data, size_t size) {
    require(tree_.last_id() == 0);
    Input in{data, data + size};
    lookahead_ = in.take<uint32_t>();
    require(lookahead_ <= kLongestPrefix);
    history_missing_ = in.take<uint8_t>();
    in.take<uint64_t>();  // the limit on held blocks, which the operator may have changed since
    counts_.forgotten = in.take<uint64_t>();
    held_when_lost_ = std::min<uint64_t>(most_held_, in.take<uint64_t>());
    const uint8_t tiers = in.take<uint8_t>();
    for (uint8_t tier = 0; tier < kTiers; ++tier)
        if (tiers >> tier & 1) use_tier(tier);
    groups_.clear();
    block_size_ = 0;
    for (uint32_t left = in.take<uint32_t>(); left; --left) {
        const int64_t key = in.take<int64_t>();
        const Need need{Need::Kind(in.take<uint8_t>()), in.take<uint32_t>(), in.take<uint32_t>(), in.take<uint32_t>()};
        require(need.kind <= Need::kUnknown && !find_group(key));
        group(key, need);
    }

    const uint32_t blocks = in.take<uint32_t>();
    require(blocks <= size / kLeastBlockBytes);
    tree_.make_room(blocks);
    std::pair<uint32_t, uint16_t> shared;  // the age and adapter of the block before
    for (uint32_t left = blocks; left; --left) {
        Name block{};
        block.native = in.take<uint64_t>(), block.state = in.take<uint64_t>();
        const Id parent = in.take<Id>();
        block.end = in.take<uint32_t>();
        const uint32_t age = in.take<uint32_t>();
        block.adapter = in.take<uint16_t>();
        const uint8_t flags = in.take<uint8_t>();
        require(parent <= tree_.last_id() && block.state < kPrime && block.end <= kLongestPrefix);

        const Block& above = tree_[parent];
        block.unnamed = bool(flags & kUnnamed), block.retired = bool(flags & kRetired);
        block.unplaced = block.unnamed || above.unplaced;
        block.unscoped = parent ? above.unscoped : bool(flags & kUnscoped);
        block.opaque = above.opaque || flags & kOpaque;
        require(block.unnamed ? !parent && !block.end : block.end > tree_.end(parent));
        size_t names = 0;
        tree_.each_named(block.native, [&](Id other) { ++names, tree_[other].shared = true; });
        require(block.retired || names < kMostNames);

        const Id id = add(block, parent);
        tree_[id].shared = names;
        for (Group& group : groups_)
            for (uint8_t tier : tiers_) set_copies(id, group.cells[tier][id], in.take<uint16_t>());
        if (!held(id)) tree_[id].released = bool(flags & kReleased);
        if (std::exchange(shared, {age, block.adapter}) != std::pair(age, block.adapter) || tree_.is_head(id))
            tree_.set_stamp(id, clock_ - age), tree_.set_adapter(id, block.adapter);
    }
    require(in.at == in.end);
}

}  // namespace kvbus
