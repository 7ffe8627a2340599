#include "python/convert.hpp"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "refuse.hpp"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "hashes travel little-endian, as they lie in memory");

namespace kvbus {
namespace {

[[noreturn]] void out_of_range() { refuse("a token is outside 0 to 4294967295; pass token ids"); }

[[noreturn]] void not_tokens() {
    throw nb::type_error("tokens must be a flat list or buffer of integers; tokenize the prompt first");
}

// Reads an int of one digit in place. A call for each token would take most of a match's time.
inline bool read_small(PyObject* item, uint32_t& token) {
    if (!PyLong_CheckExact(item)) return false;
    auto* number = reinterpret_cast<PyLongObject*>(item);
#if PY_VERSION_HEX >= 0x030C0000
    if (!PyUnstable_Long_IsCompact(number)) return false;
    const Py_ssize_t value = PyUnstable_Long_CompactValue(number);
    token = uint32_t(value);
    return value >= 0;
#else
    if (size_t(Py_SIZE(number)) > 1) return false;
    token = uint32_t(Py_SIZE(number)) * number->ob_digit[0];
    return true;
#endif
}

uint32_t read_any(nb::object item) {
    if (!PyIndex_Check(item.ptr())) not_tokens();
    int overflow = 0;
    const long long value = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
    if (PyErr_Occurred()) throw nb::python_error();
    if (overflow || value >> 32) out_of_range();
    return uint32_t(value);
}

}  // namespace

QueryTokens::QueryTokens(nb::handle tokens) {
    PyObject* object = tokens.ptr();
    if (PyUnicode_Check(object) || PyBytes_Check(object) || PyByteArray_Check(object)) not_tokens();
    if (PyObject_CheckBuffer(object)) {
        buffer_.emplace(tokens, PyBUF_RECORDS_RO);
        read_buffer();
    } else {
        read_sequence(tokens);
    }
}

uint32_t* QueryTokens::allocate(size_t size) {
    copy_.reset(new uint32_t[size]);
    data_ = copy_.get(), size_ = size;
    return copy_.get();
}

void QueryTokens::read_sequence(nb::handle tokens) {
    constexpr size_t kPrefetchAhead = 32;
    if (!PySequence_Check(tokens.ptr())) not_tokens();
    nb::object list = nb::steal(PySequence_Fast(tokens.ptr(), "tokens must be a sequence"));
    if (!list) throw nb::python_error();
    const size_t size = PySequence_Fast_GET_SIZE(list.ptr());
    uint32_t* out = allocate(size);
    PyObject** items = PySequence_Fast_ITEMS(list.ptr());
    for (size_t i = 0; i < size; ++i) {
        if (i + kPrefetchAhead < size) __builtin_prefetch(items[i + kPrefetchAhead]);
        if (read_small(items[i], out[i])) continue;
        out[i] = read_any(nb::borrow(items[i]));
        // That may have run Python code.
        if (size_t(PySequence_Fast_GET_SIZE(list.ptr())) != size)
            refuse("the token list changed while it was being read; pass a copy");
        items = PySequence_Fast_ITEMS(list.ptr());
    }
}

void QueryTokens::read_buffer() {
    const Py_buffer& view = buffer_->view;
    std::string_view format = view.format ? view.format : "B";
    const bool swapped = format.find_first_of(">!") == 0;
    if (format.find_first_of("@=<>!") == 0) format.remove_prefix(1);
    if (view.ndim != 1 || format.size() != 1 || format.find_first_of("bBhHiIlLqQnN") != 0) not_tokens();
    const bool is_signed = format[0] >= 'a';
    switch (view.itemsize) {
        case 1: return is_signed ? read_items<int8_t>(swapped) : read_items<uint8_t>(swapped);
        case 2: return is_signed ? read_items<int16_t>(swapped) : read_items<uint16_t>(swapped);
        case 4: return is_signed ? read_items<int32_t>(swapped) : read_items<uint32_t>(swapped);
        case 8: return read_items<uint64_t>(swapped);
        default: not_tokens();
    }
}

template <class T>
void QueryTokens::read_items(bool swapped) {
    const Py_buffer& view = buffer_->view;
    const size_t size = view.len / sizeof(T);
    const Py_ssize_t stride = view.strides ? view.strides[0] : Py_ssize_t{sizeof(T)};
    T bits = 0;  // of all the items together, so that the loops have no branch
    if (swapped || stride != sizeof(T) || uintptr_t(view.buf) % sizeof(T)) {
        uint32_t* out = allocate(size);
        for (size_t i = 0; i < size; ++i) {
            uint8_t bytes[sizeof(T)];
            std::memcpy(bytes, buffer_->data() + Py_ssize_t(i) * stride, sizeof(T));
            if (swapped) std::reverse(bytes, bytes + sizeof(T));
            T item;
            std::memcpy(&item, bytes, sizeof(T));
            bits |= item, out[i] = uint32_t(item);
        }
    } else if (const T* items = static_cast<const T*>(view.buf); sizeof(T) == 4) {
        data_ = static_cast<const uint32_t*>(view.buf), size_ = size;
        if (std::is_signed_v<T>)
            for (size_t i = 0; i < size; ++i) bits |= items[i];
    } else {
        uint32_t* out = allocate(size);
        for (size_t i = 0; i < size; ++i) bits |= items[i], out[i] = uint32_t(items[i]);
    }
    if (uint64_t(int64_t(bits)) >> 32) out_of_range();
}

std::vector<Mark> to_marks(nb::handle pairs, std::vector<Mark> marks) {
    if (nb::len(pairs) == 0) return marks;
    for (auto [position, value] : nb::cast<std::vector<std::pair<size_t, uint64_t>>>(pairs))
        marks.push_back({position, reduce(value)});
    std::sort(marks.begin(), marks.end(), [](const Mark& a, const Mark& b) { return a.position < b.position; });
    return marks;
}

}  // namespace kvbus
