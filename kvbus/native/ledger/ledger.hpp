// Where one worker can resume a prompt.
//
// Operations only record names and holds, and mark blocks dirty. `flush` then works resumability out
// from each dirty block downward, for as far as it changes, and gives the entries that changed.
//
//   naming.cpp    names, parents and scopes
//   holding.cpp   groups and copies
//   resuming.cpp  from holds to entries
//   bounds.cpp    what is forgotten, and when
//   twins.cpp     blocks that stand for one prefix
//   storing.cpp   checkpoints
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "hash/hasher.hpp"
#include "ledger/entries.hpp"
#include "ledger/group.hpp"

namespace kvbus {

using Natives = std::vector<uint64_t>;

struct Scope {
    uint64_t first_state;
    uint16_t adapter;
};

struct Naming {
    const Natives& natives;
    std::optional<uint64_t> parent;
    std::optional<Scope> scope;  // of a root. For a child, only its adapter counts
    Prompt prompt;               // the blocks' tokens, then the last one's lookahead
    uint32_t block_size, lookahead;
    size_t nameable;  // blocks from this one on are opaque
};

// Methods that refuse their input throw std::invalid_argument, and leave every hold as it was.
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
    };

    // At least `spare_names` released names and unplaced holds are kept, and at most `most_held` blocks held.
    Ledger(const Hasher& hasher, size_t spare_names, size_t most_held)
        : hasher_(hasher), entries_(hasher), spare_names_(spare_names), most_held_(most_held) {}

    void name(const Naming& naming);
    void rescope(uint64_t root, Scope scope);

    void group(int64_t key, Need need);
    // With `counted` each is one more copy; without, it is simply present.
    void hold(const Natives& natives, int64_t group, uint8_t tier, bool counted);
    void drop(const Natives& natives, int64_t group, std::optional<uint8_t> tier, bool counted);
    void move(const Natives& natives, int64_t group, uint8_t tier);
    void clear_tier(uint8_t tier);
    void clear_adapter(uint16_t adapter);
    void clear();
    void lose();
    void limit(size_t most_held) { most_held_ = most_held; }

    Changes flush();

    std::vector<uint8_t> save() const;
    // Into a new ledger, which is of no use if the bytes are refused.
    void load(const uint8_t* data, size_t size);

    // A name of this native hash, or 0.
    Id find(uint64_t native) const;
    bool held(Id id) const;

    const Tree& tree() const { return tree_; }
    const Entries& entries() const { return entries_; }
    const Counts& counts() const { return counts_; }
    uint32_t block_size() const { return block_size_; }
    uint32_t lookahead() const { return lookahead_; }
    size_t waiting() const { return waiting_.size(); }
    size_t bytes() const;

private:
    struct Ticket {
        Id id;
        uint32_t stamp;  // the ticket is void once the block has another
    };

    // naming.cpp
    void check(const Naming& naming);
    void name_under(Id parent, const Naming& naming);
    Id place(const Block& wanted, Id parent);
    void adopt(Id id, const Block& wanted, Id parent);
    void rebase(Id top, const Block& wanted);
    Id add(const Block& block, Id parent, const uint64_t* slot = nullptr);
    Id add_unnamed(uint64_t native);

    // holding.cpp
    Group* find_group(int64_t key);
    void use_tier(uint8_t tier);
    void cover(Id id);
    void set_copies(Id id, Cell& cell, uint16_t copies);
    void drop_all(Id id);
    void tally(const Block& block, int step);
    void heal(Id id, Group& group);
    template <class Change>
    void each_block(const Natives& natives, Change change);

    // resuming.cpp
    void mark_dirty(Id id);
    void touch(Id id);
    void settle();
    bool evaluate(Id id);
    void count_leading(Id id, int step);
    void publish();
    void withdraw_all();

    // twins.cpp
    void look_for_twin(Id id);
    void note_fork(Id id);
    void forget_fork(Id id);
    void expect_twins();

    // bounds.cpp
    uint32_t tick() { return clock_ = clock_ + 1 ? clock_ + 1 : 1; }
    void wait(Id id);
    void expire();
    void shed();
    void sweep();
    void compact();

    const Hasher& hasher_;
    Tree tree_;
    Entries entries_;
    std::vector<Group> groups_;
    std::vector<uint8_t> tiers_{0};  // those in use, fastest first
    uint32_t block_size_ = 0;        // of the entries: the least common multiple of the groups'
    uint32_t lookahead_ = 0;
    uint32_t named_size_ = 0;  // the tokens in a block of the first naming
    Table forks_;              // the states of the blocks that have siblings or no parent

    std::deque<Ticket> waiting_;
    size_t checked_ = 0;  // tickets that were there at the last flush
    size_t spare_names_, most_held_;
    size_t held_when_lost_ = 0;
    bool history_missing_ = false;
    uint32_t clock_ = 1;
    Counts counts_;

    std::vector<Id> dirty_, touched_, expired_;
    std::vector<Id> just_added_;  // by the last naming, each the only name of its hash
    std::vector<Id> scratch_, parents_;  // kept between calls for their capacity
};

}  // namespace kvbus
