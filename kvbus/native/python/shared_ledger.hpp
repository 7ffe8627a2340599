// A ledger that the bridge may work on in another thread, so that a pass over millions of blocks does not stop it.
#pragma once

#include <mutex>

#include "ledger/ledger.hpp"
#include "python/convert.hpp"

namespace kvbus {

// The bridge leaves a ledger alone while another thread has it. The lock is what makes a slip harmless.
class SharedLedger {
public:
    static constexpr size_t kWorthReleasing = 1 << 16;  // blocks; getting the GIL back can take milliseconds

    SharedLedger(const Hasher& hasher, size_t spare_names, size_t most_held) : ledger_(hasher, spare_names, most_held) {}

    // Calls `work` with the ledger. It must not run Python code, which could let another thread take the GIL.
    template <class Work>
    auto use(Work work) {
        std::lock_guard lock(mutex_);
        if (std::exchange(loss_due_, false)) ledger_.lose();
        return work(ledger_);
    }

    // As `use`, but other Python threads run meanwhile if there are many `blocks` to visit.
    template <class Work>
    auto use_for(size_t blocks, Work work) {
        std::optional<nb::gil_scoped_release> released;
        if (blocks > kWorthReleasing) released.emplace();
        return use(work);
    }

    // A loss visits every block, so it is put off until the ledger is next used, which can be in another thread.
    void lose() {
        std::lock_guard lock(mutex_);
        loss_due_ = true;
    }

    void clear() {
        std::lock_guard lock(mutex_);
        loss_due_ = false;
        ledger_.clear();
    }

    size_t size() {
        std::lock_guard lock(mutex_);
        return ledger_.tree().size();
    }

    size_t flush_cost() {
        std::lock_guard lock(mutex_);
        return ledger_.flush_cost() + (loss_due_ ? ledger_.tree().size() : 0);
    }

    bool voided() {
        std::lock_guard lock(mutex_);
        return loss_due_ || ledger_.was_cleared();
    }

private:
    std::mutex mutex_;
    Ledger ledger_;
    bool loss_due_ = false;
};

}  // namespace kvbus
