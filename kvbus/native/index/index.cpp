#include "index/index.hpp"

#include <cstring>
#include <numeric>
#include <stdexcept>
#include <thread>

namespace kvbus {

Index::Worker& Index::at(uint32_t worker) const {
    if (worker >= workers_.size() || !workers_[worker]) throw std::out_of_range("no such worker in the index");
    return *workers_[worker];
}

std::unique_lock<std::shared_mutex> Index::lock_to_write() {
    if (std::unique_lock lock(mutex_, std::try_to_lock); lock) return lock;
    writer_waits_ = true;
    std::unique_lock lock(mutex_);
    writer_waits_ = false;
    return lock;
}

void Index::give_way() const {
    while (writer_waits_) std::this_thread::yield();
}

void Index::open(uint32_t number, size_t expected) {
    close(number);
    auto worker = std::make_unique<Worker>();
    worker->entries = EntryTable(expected);
    auto lock = lock_to_write();
    if (number >= workers_.size()) workers_.resize(number + 1);
    workers_[number] = std::move(worker);
}

void Index::close(uint32_t number) {
    if (number >= workers_.size() || !workers_[number]) return;
    std::unique_ptr<Worker> gone;  // freed once the lock is released
    auto lock = lock_to_write();
    gone = std::move(workers_[number]);
    set_shape(*gone, {});
    gone->firsts.each([&](uint64_t key) { remove_first(number, key); });
}

void Index::show(uint32_t worker, Shape shape) {
    auto lock = lock_to_write();
    set_shape(at(worker), shape);
}

void Index::set_shape(Worker& worker, Shape shape) {
    if (worker.shape.block_size && --grids_[worker.grid()] == 0) grids_.erase(worker.grid());
    worker.shape = shape;
    if (shape.block_size) ++grids_[worker.grid()];
}

void Index::apply(uint32_t number, const uint8_t* hashes, const uint8_t* marks, size_t count) {
    Worker& worker = at(number);
    auto hash_at = [hashes](size_t i) {
        uint64_t hash;
        std::memcpy(&hash, hashes + 8 * i, 8);
        return hash;
    };

    const size_t removals = std::count_if(marks, marks + count, [](uint8_t mark) { return !(mark & kMarkBits); });
    if (worker.entries.crowded(count - removals)) refit(worker.entries, count - removals);

    auto lock = lock_to_write();
    each_prefetched(count, [&](size_t i) { worker.entries.prefetch(hash_at(i)); }, [&](size_t i) {
        const uint64_t hash = hash_at(i), key = first_key(hash);
        const uint8_t mark = marks[i] & kMarkBits;
        const uint8_t before = worker.entries.set(hash, mark);
        worker.digest += digest_term(hash, mark) - digest_term(hash, before);
        if (mark && marks[i] & kFirst && !worker.firsts.find(key)) {
            worker.firsts.fit(1);
            worker.firsts.insert(key);
            workers_by_first_block_[key].push_back(number);
        } else if (!mark && before) {
            if (const uint64_t* first = worker.firsts.find(key)) worker.firsts.erase(first), remove_first(number, key);
        }
    });
    lock.unlock();
    if (removals && worker.entries.sparse()) refit(worker.entries, 0);
}

// Only this thread writes, so a table is copied to its new size while readers go on.
void Index::refit(EntryTable& table, size_t more) {
    EntryTable other = table.fitted(more);
    auto lock = lock_to_write();
    std::swap(table, other);
}

void Index::remove_first(uint32_t worker, uint64_t key) {
    const auto found = workers_by_first_block_.find(key);
    std::vector<uint32_t>& numbers = found->second;
    numbers.erase(std::find(numbers.begin(), numbers.end(), worker));
    if (numbers.empty()) workers_by_first_block_.erase(found);
}

// The caller gave hashes only at multiples of its own block size. A worker with smaller blocks has a first block
// whose hash is not among them, so the map of first blocks would miss it. Every worker is therefore checked.
void Index::match(const GivenPrefixes& prefixes, Question question, std::vector<Hit>& hits) const {
    std::shared_lock lock(mutex_);
    for (uint32_t number = 0; number < workers_.size(); ++number) {
        const Worker* worker = workers_[number].get();
        if (!worker || !worker->shape.block_size || worker->shape.lookahead % prefixes.step) continue;
        const size_t stride = std::lcm(size_t{worker->shape.block_size}, prefixes.step);
        if (prefixes.size() < stride + worker->shape.lookahead) continue;
        Search<const GivenPrefixes> search(prefixes, {uint32_t(stride), worker->shape.lookahead});
        if (!worker->has(search.hash(1))) continue;
        if (Hit hit = search.run(number, *worker, question); hit.reach) hits.push_back(hit);
    }
}

size_t Index::bytes(uint32_t worker) const {
    constexpr size_t kFirstBlockBytes = 88;  // a node of the shared map, with its list
    return at(worker).entries.bytes() + at(worker).firsts.bytes() + at(worker).firsts.size() * kFirstBlockBytes;
}

}  // namespace kvbus
