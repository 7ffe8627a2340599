// A worker's table, and the kernels that write it. See tables.py.
//
// In every kernel the threads are independent: there is no barrier, shared memory or warp operation.
// Every parameter has 64 bits.
namespace kvbus {

// A slot keeps its key once claimed, so that threads never move one another's entries.
struct alignas(16) Slot {
    uint64_t key;      // a hash with its last three bits set, or 0
    uint64_t version;  // the number of the last change to it, and below that its mark
};

// The slots follow it. The host keeps a quarter of them free, so every probe ends.
struct Table {
    uint64_t count, digest, claimed, padding;

    Slot* slots() { return reinterpret_cast<Slot*>(this + 1); }

    static uint64_t home(uint64_t key, uint64_t capacity) { return (key >> 32) * capacity >> 32; }

    uint8_t mark(uint64_t hash, uint64_t capacity) {
        const uint64_t key = hash | kMarkBits;
        for (uint64_t i = home(key, capacity);; i = i + 1 == capacity ? 0 : i + 1) {
            const Slot slot = slots()[i];
            if (slot.key == key) return slot.version & kMarkBits;
            if (!slot.key) return kRemoved;
        }
    }

    Slot& claim(uint64_t key, uint64_t capacity) {
        for (uint64_t i = home(key, capacity);; i = i + 1 == capacity ? 0 : i + 1) {
            const uint64_t held = atomicCAS(&slots()[i].key, 0ull, key);
            if (!held) atomicAdd(&claimed, 1ull);
            if (!held || held == key) return slots()[i];
        }
    }
};

// One worker's part of a batch of changes. It starts where the one before ends.
struct Part {
    Table* table;
    uint64_t capacity, end;
};

inline uint64_t thread_number() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// A thread for each change. Of those to one hash the highest number wins, whichever thread comes first,
// and each winner so far accounts for the mark that it displaced.
extern "C" __global__ void apply_changes(uint64_t threads, const Part* parts, uint64_t part_count,
                                         const uint64_t* hashes, const uint8_t* marks, uint64_t first_number) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    uint64_t low = 0;
    for (uint64_t high = part_count - 1; low < high;) {
        const uint64_t middle = (low + high) / 2;
        if (parts[middle].end <= i) low = middle + 1;
        else high = middle;
    }
    Table& table = *parts[low].table;
    const uint64_t hash = hashes[i];
    const uint8_t mark = marks[i] & kMarkBits;
    const uint64_t version = (first_number + i) << 3 | mark;
    const uint64_t before = atomicMax(&table.claim(hash | kMarkBits, parts[low].capacity).version, version);
    const uint8_t displaced = before & kMarkBits;
    if (before > version || displaced == mark) return;
    atomicAdd(&table.digest, digest_term(hash, mark) - digest_term(hash, displaced));
    if (!mark || !displaced) atomicAdd(&table.count, mark ? 1ull : ~0ull);
}

// A thread for each slot of `from`. Removed entries stay behind.
extern "C" __global__ void move_entries(uint64_t threads, Table* from, Table* to, uint64_t capacity) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    if (i == 0) to->count = from->count, to->digest = from->digest;
    const Slot slot = from->slots()[i];
    if (slot.version & kMarkBits) to->claim(slot.key, capacity).version = slot.version;
}

}  // namespace kvbus
