// The ledger records what one worker's cache holds, and works out where that worker can resume a prompt.
//
// It keeps two kinds of fact apart, because engines report them apart. A block's *name* ties the engine's own
// (native) hash to a parent and to tokens, from which the block's canonical hash follows. A *hold* says that a
// cache group has a copy of the block in some tier. Named blocks form a tree by prefix (tree.hpp). A hold may
// arrive before its name, and a child before its parent.
//
// A block is hidden, and never published, while it is unplaced (its chain of parents does not reach a prompt's
// first block), unscoped (its adapter and salt are unknown) or opaque (it depends on something that no query can
// give). Each of these passes from parent to child. The hash is linear, so when a missing parent or scope arrives,
// a whole subtree moves into place without its tokens.
//
// For each block, group and tier the ledger keeps a *shortfall*: how many more consecutive held blocks the group
// needs before it could resume (group.hpp). A child's shortfall follows from its parent's. A block is resumable
// from a tier if it is held, ends on a block boundary of every group, and has a shortfall of 0 in every group.
//
// Operations mostly just record names and holds, and mark blocks dirty. `flush` then evaluates each dirty block,
// and its descendants for as far as anything changes, and returns the entries that changed. After a flush:
//
//   - Every resumable block has an entry. So has each of its ancestors that ends on such a boundary, with the
//     mark kLeads if it is not resumable itself. That is what lets a consumer bisect.
//   - No more than `most_held` blocks are held. Beyond that limit the oldest leaves are dropped.
//   - A block that is not held, or not placed, waits in one bounded queue. When it reaches the front, any hold is
//     dropped, and the block is removed as soon as it has no children. So an evicted parent keeps its name
//     while anything below it lives, and its children are resumable again when it returns.
//
// When events are lost, `lose` drops every hold and keeps the names. An engine does not announce a cached prefix
// twice, so until the next `clear`, a GPU store in a full-attention group is taken as proof of its ancestors too.
//
//   naming.cpp    names, parents and scopes
//   placing.cpp   blocks that are known by position alone, and the search by tokens
//   holding.cpp   groups and copies
//   resuming.cpp  from holds to entries
//   bounds.cpp    what is forgotten to bound memory, and when
//   twins.cpp     "twins": distinct native blocks that stand for the same prefix, and so share an entry
//   storing.cpp   checkpoints
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "hash/hasher.hpp"
#include "ledger/entries.hpp"
#include "ledger/group.hpp"
#include "refuse.hpp"

namespace kvbus {

using Natives = std::vector<uint64_t>;

struct Scope {
    uint64_t first_state;
    uint16_t adapter;
};

// The arguments of Ledger::name: a chain of consecutive blocks, and their tokens.
struct Naming {
    const Natives& natives;
    std::optional<uint64_t> parent;
    std::optional<Scope> scope;  // used in full for a first block; for a child, only to check the adapter
    Prompt prompt;               // the blocks' tokens, then the last one's lookahead
    uint32_t block_size, lookahead;
    size_t nameable;  // blocks from this one on are opaque
};

// What the engine asks of a hit, beyond each group's need. `kvbus.plugin.HitRules` explains the fields.
struct HitRules {
    uint32_t minimum_hit = 0, offload_step = 1, offload_gain = 0;
    bool offload_alone = false;

    bool operator==(const HitRules& other) const {
        return minimum_hit == other.minimum_hit && offload_step == other.offload_step &&
               offload_gain == other.offload_gain && offload_alone == other.offload_alone;
    }
};

// Methods that refuse their input throw Refused, and leave every hold as it was.
class Ledger {
public:
    static constexpr size_t kMostGroups = 64, kMostNames = 16;
    static constexpr uint32_t kLongestPrefix = 1u << 30;

    struct Counts {
        size_t held = 0;       // blocks with a copy anywhere
        size_t orphans = 0;    // blocks ever stored under an unknown parent
        size_t unplaced = 0;   // held, with no name or no path to a root
        size_t unscoped = 0;   // held, in an unknown scope
        size_t forgotten = 0;  // holds dropped to stay within bounds
        // Stores whose first block was evicted since the last flush. No update shows that, so this tells routers.
        size_t returned = 0;
    };

    // The expiry queue has room for at least `spare_names` blocks. At most `most_held` blocks stay held.
    Ledger(const Hasher& hasher, size_t spare_names, size_t most_held)
        : hasher_(hasher), entries_(hasher), spare_names_(spare_names), most_held_(most_held) {}

    void name(const Naming& naming);
    void rescope(uint64_t root, Scope scope);
    void count_back(const Natives& natives, uint32_t block_size);
    // The blocks that end after exactly these tokens, which follow `parent` or else start a prompt in `scope`.
    Natives find_by_tokens(std::optional<uint64_t> parent, std::optional<Scope> scope, const Prompt& prompt);

    void group(int64_t key, Need need);
    void set_rules(HitRules rules);
    // With `counted`, each hash adds one copy. Without it, the block is simply marked as present.
    void hold(const Natives& natives, int64_t group, uint8_t tier, bool counted);
    void drop(const Natives& natives, int64_t group, std::optional<uint8_t> tier, bool counted);
    void move(const Natives& natives, int64_t group, uint8_t tier);
    void clear_tier(uint8_t tier);
    void clear_adapter(uint16_t adapter, bool keep_names);
    void clear();
    void lose();
    void limit(size_t most_held) { most_held_ = most_held; }

    Changes flush();
    // About how many blocks the next flush will visit.
    size_t flush_cost() const;
    bool was_cleared() const { return cleared_.has_value(); }  // since the last flush

    std::vector<uint8_t> save() const;
    // Call this on a new ledger only. If it throws, the ledger is partly loaded and must be discarded.
    void load(const uint8_t* data, size_t size);

    // Returns a named block that has this native hash, or 0 if there is none.
    Id find(uint64_t native) const;
    bool held(Id id) const;
    uint16_t copies(Id id, int64_t group, uint8_t tier);

    const Tree& tree() const { return tree_; }
    const Entries& entries() const { return entries_; }
    const Counts& counts() const { return counts_; }
    uint32_t block_size() const { return block_size_; }
    uint32_t lookahead() const { return lookahead_; }
    size_t waiting() const { return expiry_queue_.size(); }
    size_t bytes() const;

private:
    // A block, its parent, and the lengths of their prefixes.
    struct Step {
        Id id, parent;
        uint32_t start, end;
    };

    // What the ledger had when it was cleared.
    struct Cleared {
        Tree tree;
        Entries entries;
        std::deque<Id> expiry_queue;
    };

    // naming.cpp
    void check(const Naming& naming);
    void name_under(Id parent, const Naming& naming);
    Id place(const Name& wanted, Id parent);
    Id place_among_known(const Name& wanted, Id parent);
    void reparent(Id id, const Name& wanted, Id parent);
    void rebase(Id top, const Name& wanted);
    Id add(const Name& name, Id parent);
    Id add_unnamed(uint64_t native);

    // placing.cpp
    bool lacks_tokens(Id id) const;
    Id place_before(Id next, Id id, uint64_t native, uint32_t block_size);
    void splice(Id id, Id ancestor);
    bool is_root(Id id) const;
    void list_roots();
    void note_root(Id id);

    // holding.cpp
    Group* find_group(int64_t key);
    void use_tier(uint8_t tier);
    void grow_cells();
    void set_copies(Id id, Cell& cell, uint16_t copies);
    void drop_all(Id id);
    void count_held(const Block& block, int step);
    void hold_ancestors(Id id, Group& group);
    template <class Change>
    void each_block(const Natives& natives, Change change);

    // resuming.cpp
    void mark_dirty(Id id);
    void touch(Id id);
    void evaluate_dirty();
    bool evaluate(Id id);
    bool update_shortfalls(const Step& step, uint8_t tier, bool gpu_resumes, bool& changed);
    void count_leading(Id id, int step);
    void publish();

    // twins.cpp
    void look_for_twin(Id id);
    void note_fork(Id id);
    void forget_fork(Id id);
    void expect_twins();

    // bounds.cpp
    void queue_for_expiry(Id id);
    void expire();
    void drop_oldest_leaves();
    void remove_expired();
    void compact();
    // A flush keeps this much room in the table of native hashes, so that `name` seldom has to enlarge it.
    size_t headroom() const { return tree_.size() / 16; }

    const Hasher& hasher_;
    Tree tree_;
    Entries entries_;
    std::optional<Cleared> cleared_;
    std::vector<Group> groups_;
    std::vector<uint8_t> tiers_{0};  // those in use, fastest first
    uint32_t block_size_ = 0;        // of the entries: the least common multiple of the groups'
    uint32_t lookahead_ = 0;
    uint32_t named_size_ = 0;  // the tokens in a block of the first naming
    Table forks_;              // the states of the blocks that have siblings or no parent
    HitRules rules_;
    Column<uint32_t> past_gpu_;  // with `offload_gain`: each block's tokens past the GPU's hit, up to that gain
    std::set<std::pair<uint64_t, uint64_t>> roots_;  // the states and native hashes of first blocks
    size_t most_roots_ = 0;                          // 0 until `roots_` is in use

    std::deque<Id> expiry_queue_;
    size_t spare_names_, most_held_;
    size_t held_when_lost_ = 0;
    bool history_missing_ = false;
    uint32_t clock_ = 0;  // counts calls of `hold`
    Counts counts_;

    std::vector<Id> dirty_, touched_, expired_;
    std::vector<Id> just_added_;  // the blocks that the last `name` added under hashes that were new
    std::vector<Id> scratch_, parents_;  // kept between calls for their capacity
};

}  // namespace kvbus
