// The memory under every table.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>
#include <utility>

#include <sys/mman.h>

namespace kvbus {

// A zero-filled array. Large ones are mapped, so that freeing one gives its memory back to the system.
template <class T>
class Pages {
public:
    Pages() = default;
    explicit Pages(size_t count) : count_(count) {
        if (bytes() >= kMapped) {
            void* pages = mmap(nullptr, mapped(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            data_ = pages == MAP_FAILED ? nullptr : static_cast<T*>(pages);
#ifdef MADV_HUGEPAGE
            if (data_) madvise(pages, bytes(), MADV_HUGEPAGE);  // a table is touched all over, and at random
#endif
        } else {
            data_ = static_cast<T*>(std::calloc(count + 1, sizeof(T)));
        }
        if (!data_) throw std::bad_alloc();
    }
    Pages(Pages&& other) noexcept { *this = std::move(other); }
    Pages& operator=(Pages&& other) noexcept {
        std::swap(data_, other.data_);
        std::swap(count_, other.count_);
        return *this;
    }
    ~Pages() {
        if (bytes() >= kMapped) munmap(data_, mapped());
        else std::free(data_);
    }

    T& operator[](size_t i) { return data_[i]; }
    const T& operator[](size_t i) const { return data_[i]; }
    size_t size() const { return count_; }
    size_t bytes() const { return count_ * sizeof(T); }

private:
    static constexpr size_t kMapped = 64 << 10, kHugePage = 2 << 20;

    // Linux aligns a mapping for huge pages only if its length is a multiple of one. The excess is never touched.
    size_t mapped() const { return bytes() < kHugePage ? bytes() : (bytes() + kHugePage - 1) / kHugePage * kHugePage; }

    T* data_ = nullptr;
    size_t count_ = 0;
};

inline void prefetch_line(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");  // or GCC takes a function that only prefetches to have no effect, and drops the call
}

// Calls `work` for 0 to `count`, and `prefetch` for each number a little earlier, so that cache misses overlap.
template <class Prefetch, class Work>
void each_prefetched(size_t count, Prefetch prefetch, Work work) {
    constexpr size_t kAhead = 12;
    for (size_t i = 0; i < std::min(kAhead, count); ++i) prefetch(i);
    for (size_t i = 0; i < count; ++i) {
        if (i + kAhead < count) prefetch(i + kAhead);
        work(i);
    }
}

}  // namespace kvbus
