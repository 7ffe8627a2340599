// Notices when there may be twins: two native blocks that stand for the same prefix.
//
// While every naming has one block size, the first two twins must be siblings, or both roots. So only the
// blocks at a fork are looked up by state, and a plain chain costs nothing.
#include "ledger/ledger.hpp"

namespace kvbus {

// Call this when the block has just been linked into the tree, or has just stopped being hidden.
void Ledger::look_for_twin(Id id) {
    if (tree_.parent(id) && !tree_.has_siblings(id)) return;
    note_fork(id);
    if (const Id next = tree_.next(id)) note_fork(next);  // it may have been an only child until now
}

void Ledger::note_fork(Id id) {
    Block& block = tree_[id];
    if (entries_.expects_twins() || block.hidden() || block.at_fork) return;
    const uint64_t word = word_of(block.state) | 1;
    if (forks_.find(word)) return expect_twins();
    forks_.fit(1);
    forks_.insert(word);
    block.at_fork = true;
}

void Ledger::forget_fork(Id id) {
    if (tree_[id].at_fork && !entries_.expects_twins()) forks_.erase(forks_.find(word_of(tree_[id].state) | 1));
}

void Ledger::expect_twins() {
    if (entries_.expects_twins()) return;
    entries_.expect_twins();
    forks_ = {};
    tree_.each([&](Id id) {
        if (const Block& block = tree_[id]; block.published) entries_.enter(block.state, block.first, block.published);
    });
}

}  // namespace kvbus
