// Python's values as the native structures take them.
#pragma once

#include <memory>
#include <string_view>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "hash/hasher.hpp"

namespace nb = nanobind;

namespace kvbus {

void bind_hash(nb::module_& module);
void bind_ledger(nb::module_& module);
void bind_index(nb::module_& module);
void bind_history(nb::module_& module);

// A view of an object's buffer.
struct Buffer {
    Py_buffer view;

    explicit Buffer(nb::handle object, int flags = PyBUF_SIMPLE) {
        if (PyObject_GetBuffer(object.ptr(), &view, flags)) throw nb::python_error();
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(&view); }

    const uint8_t* data() const { return static_cast<const uint8_t*>(view.buf); }
    size_t size() const { return size_t(view.len); }
    std::string_view text() const { return {static_cast<const char*>(view.buf), size()}; }
};

// A query's tokens, from a sequence or an integer buffer. A uint32 or int32 buffer is not copied.
class QueryTokens {
public:
    explicit QueryTokens(nb::handle tokens);

    Prompt prompt(const std::vector<Mark>& marks) const { return {data_, size_, marks}; }

private:
    void read_sequence(nb::handle tokens);
    void read_buffer();
    template <class T>
    void read_items(bool swapped);
    uint32_t* allocate(size_t size);

    std::optional<Buffer> buffer_;
    std::unique_ptr<uint32_t[]> copy_;
    const uint32_t* data_ = nullptr;
    size_t size_ = 0;
};

// From (position, value) pairs in any order.
std::vector<Mark> to_marks(nb::handle pairs, std::vector<Mark> marks = {});

template <class T>
nb::bytes to_bytes(const std::vector<T>& items) {
    return nb::bytes(items.data(), items.size() * sizeof(T));
}

}  // namespace kvbus
