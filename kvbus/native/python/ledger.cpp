#include <cstring>

#include <nanobind/stl/tuple.h>

#include "hash/tokens.hpp"
#include "python/shared_ledger.hpp"

namespace kvbus {
namespace {

using ScopePair = std::optional<std::pair<uint64_t, uint16_t>>;

// The signed and unsigned forms of an integer hash give the same value. A bytes hash is folded to 64 bits.
uint64_t to_native(PyObject* hash) {
    if (PyLong_CheckExact(hash)) return PyLong_AsUnsignedLongLongMask(hash);
    if (!PyBytes_Check(hash)) refuse("a block hash is neither an integer nor bytes");
    const size_t size = PyBytes_GET_SIZE(hash);
    uint64_t folded = size;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        std::memcpy(&word, PyBytes_AS_STRING(hash) + at, std::min<size_t>(8, size - at));
        folded = siphash13(folded, 0, word);
    }
    return folded;
}

Natives to_natives(nb::handle hashes) {
    if (PyMemoryView_Check(hashes.ptr())) {
        const Buffer buffer(hashes, PyBUF_RECORDS_RO);
        const std::string_view format = buffer.view.format;
        if ((format == "Q" || format == "q") && PyBuffer_IsContiguous(&buffer.view, 'C')) {
            Natives natives(buffer.size() / 8);
            std::copy_n(buffer.data(), buffer.size(), reinterpret_cast<uint8_t*>(natives.data()));
            return natives;
        }
    }
    nb::object list = nb::steal(PySequence_Fast(hashes.ptr(), "block hashes must be a sequence"));
    if (!list) throw nb::python_error();
    Natives natives(PySequence_Fast_GET_SIZE(list.ptr()));
    PyObject** items = PySequence_Fast_ITEMS(list.ptr());
    std::transform(items, items + natives.size(), natives.begin(), to_native);
    return natives;
}

std::optional<Scope> to_scope(const ScopePair& pair) {
    if (!pair) return std::nullopt;
    return Scope{reduce(pair->first), pair->second};
}

uint8_t to_tier(unsigned tier) {
    if (tier >= kTiers) refuse("there is no such tier");
    return uint8_t(tier);
}

std::optional<uint64_t> to_parent(nb::handle parent) {
    return parent.is_none() ? std::nullopt : std::optional(to_native(parent.ptr()));
}

// As `to_bytes`, but a large vector is copied and freed while other Python threads run.
template <class T>
nb::bytes move_to_bytes(std::vector<T> items) {
    if (items.size() <= SharedLedger::kWorthReleasing) return to_bytes(items);
    auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, items.size() * sizeof(T)));
    if (!bytes.ptr()) throw nb::python_error();
    char* data = PyBytes_AS_STRING(bytes.ptr());
    {
        nb::gil_scoped_release released;
        std::memcpy(data, items.data(), items.size() * sizeof(T));
        std::vector<T>().swap(items);
    }
    return bytes;
}

nb::tuple to_tuple(Changes changes) {
    return nb::make_tuple(move_to_bytes(std::move(changes.hashes)), move_to_bytes(std::move(changes.marks)));
}

void name(SharedLedger& self, nb::handle hashes, const Tokens& tokens, uint32_t block_size, nb::handle parent,
          const ScopePair& scope, nb::handle media, uint32_t lookahead, std::optional<size_t> nameable) {
    const Natives natives = to_natives(hashes);
    const std::vector<Mark> marks = to_marks(media, tokens.high);
    const Naming naming{natives,    to_parent(parent), to_scope(scope), {tokens.low.data(), tokens.size(), marks},
                        block_size, lookahead,         nameable.value_or(natives.size())};
    self.use([&](Ledger& ledger) { ledger.name(naming); });
}

Natives find_by_tokens(SharedLedger& self, const Tokens& tokens, nb::handle parent, const ScopePair& scope) {
    const std::vector<Mark> marks = to_marks(nb::tuple(), tokens.high);
    const Prompt prompt{tokens.low.data(), tokens.size(), marks};
    return self.use([&](Ledger& ledger) { return ledger.find_by_tokens(to_parent(parent), to_scope(scope), prompt); });
}

using Description = std::tuple<std::optional<uint64_t>, uint32_t, bool, bool, bool, bool>;

std::optional<Description> describe(const Ledger& ledger, uint64_t native) {
    const Id id = ledger.find(native);
    if (!id) return std::nullopt;
    const Tree& tree = ledger.tree();
    const Block& block = tree[id];
    const Id parent = tree.parent(id);
    return Description{parent ? std::optional(tree[parent].native) : std::nullopt, tree.end(id), !block.unplaced,
                       !block.unplaced && !block.unscoped, ledger.held(id), tree.child(id) != 0};
}

Natives descendants(const Ledger& ledger, uint64_t native, size_t most) {
    Natives found;
    const Id top = ledger.find(native);
    if (!top) return found;
    ledger.tree().walk(top, [&](Id id) {
        if (id != top && !ledger.tree()[id].retired) found.push_back(ledger.tree()[id].native);
        return found.size() < most;
    });
    return found;
}

template <class Read>
auto getter(Read read) {
    return [read](SharedLedger& self) { return self.use(read); };
}

}  // namespace

void bind_ledger(nb::module_& module) {
    using nb::arg;
    using Self = SharedLedger;
    nb::class_<Self>(module, "Ledger")
        .def(nb::init<const Hasher&, size_t, size_t>(), nb::keep_alive<1, 2>())
        .def("name", &name, arg(), arg(), arg(), arg().none(), arg().none(), arg(), arg(), arg().none())
        .def("rescope", [](Self& self, nb::handle root, std::pair<uint64_t, uint16_t> scope) {
            self.use([&](Ledger& ledger) { ledger.rescope(to_native(root.ptr()), *to_scope(scope)); });
        })
        .def("count_back", [](Self& self, nb::handle hashes, uint32_t block_size) {
            const Natives natives = to_natives(hashes);
            self.use([&](Ledger& ledger) { ledger.count_back(natives, block_size); });
        })
        .def("find", &find_by_tokens, arg(), arg().none(), arg().none())
        .def("rules", [](Self& self, uint32_t minimum_hit, uint32_t step, uint32_t gain, bool alone) {
            self.use([&](Ledger& ledger) { ledger.set_rules({minimum_hit, step, gain, alone}); });
        })
        .def("group", [](Self& self, int64_t key, uint8_t kind, uint32_t block_size, uint32_t span, uint32_t sink) {
            const Need need{std::min(Need::Kind(kind), Need::kUnknown), block_size, span, sink};
            self.use([&](Ledger& ledger) { ledger.group(key, need); });
        })
        .def("hold", [](Self& self, nb::handle hashes, int64_t group, unsigned tier, bool counted) {
            const Natives natives = to_natives(hashes);
            self.use([&](Ledger& ledger) { ledger.hold(natives, group, to_tier(tier), counted); });
        })
        .def("drop", [](Self& self, nb::handle hashes, int64_t group, std::optional<unsigned> tier, bool counted) {
            const Natives natives = to_natives(hashes);
            const std::optional<uint8_t> only = tier ? std::optional(to_tier(*tier)) : std::nullopt;
            self.use([&](Ledger& ledger) { ledger.drop(natives, group, only, counted); });
        }, arg(), arg(), arg().none(), arg())
        .def("move", [](Self& self, nb::handle hashes, int64_t group, unsigned tier) {
            const Natives natives = to_natives(hashes);
            self.use([&](Ledger& ledger) { ledger.move(natives, group, to_tier(tier)); });
        })
        .def("clear_tier", [](Self& self, unsigned tier) {
            self.use([&](Ledger& ledger) { ledger.clear_tier(to_tier(tier)); });
        })
        .def("clear_adapter", [](Self& self, uint16_t adapter, bool keep_names) {
            self.use_for(self.size(), [&](Ledger& ledger) { ledger.clear_adapter(adapter, keep_names); });
        })
        .def("clear", &Self::clear)
        .def("lose", &Self::lose)
        .def("limit", [](Self& self, size_t most_held) { self.use([&](Ledger& ledger) { ledger.limit(most_held); }); })
        .def("flush", [](Self& self) {
            return to_tuple(self.use_for(self.flush_cost(), [](Ledger& ledger) { return ledger.flush(); }));
        })
        .def("snapshot", [](Self& self) {
            auto take = [](Ledger& ledger) { return ledger.entries().snapshot(ledger.tree()); };
            return to_tuple(self.use_for(self.size(), take));
        })
        .def("save", [](Self& self) {
            return move_to_bytes(self.use_for(self.size(), [](Ledger& ledger) { return ledger.save(); }));
        })
        .def("load", [](Self& self, nb::handle saved) {
            const Buffer buffer(saved);
            self.use_for(buffer.size() / 32, [&](Ledger& ledger) { ledger.load(buffer.data(), buffer.size()); });
        })
        .def("describe", [](Self& self, nb::handle hash) {
            return self.use([&](Ledger& ledger) { return describe(ledger, to_native(hash.ptr())); });
        })
        .def("is_placed", [](Self& self, nb::handle hash) {
            return self.use([&](Ledger& ledger) {
                const Id id = ledger.find(to_native(hash.ptr()));
                return id && !ledger.tree()[id].unplaced;
            });
        })
        .def("copies", [](Self& self, nb::handle hash, int64_t group, unsigned tier) {
            const uint64_t native = to_native(hash.ptr());
            return self.use([&](Ledger& ledger) { return ledger.copies(ledger.find(native), group, to_tier(tier)); });
        })
        .def("descendants", [](Self& self, nb::handle hash, size_t most) {
            return self.use([&](Ledger& ledger) { return descendants(ledger, to_native(hash.ptr()), most); });
        })
        .def("entries_marked", [](Self& self, uint8_t mark) {
            return self.use([&](Ledger& ledger) { return mark && mark <= kLeads ? ledger.entries().count(mark) : 0; });
        })
        .def_prop_ro("flush_cost", &Self::flush_cost)
        .def_prop_ro("voided", &Self::voided)
        .def_prop_ro("names", &Self::size)
        .def_prop_ro("block_size", getter([](Ledger& ledger) { return ledger.block_size(); }))
        .def_prop_ro("lookahead", getter([](Ledger& ledger) { return ledger.lookahead(); }))
        .def_prop_ro("count", getter([](Ledger& ledger) { return ledger.entries().size(); }))
        .def_prop_ro("digest", getter([](Ledger& ledger) { return ledger.entries().digest(); }))
        .def_prop_ro("held", getter([](Ledger& ledger) { return ledger.counts().held; }))
        .def_prop_ro("orphans", getter([](Ledger& ledger) { return ledger.counts().orphans; }))
        .def_prop_ro("unplaced", getter([](Ledger& ledger) { return ledger.counts().unplaced; }))
        .def_prop_ro("unscoped", getter([](Ledger& ledger) { return ledger.counts().unscoped; }))
        .def_prop_ro("forgotten", getter([](Ledger& ledger) { return ledger.counts().forgotten; }))
        .def_prop_ro("returned", getter([](Ledger& ledger) { return ledger.counts().returned; }))
        .def_prop_ro("bytes", getter([](Ledger& ledger) { return ledger.bytes(); }));
}

}  // namespace kvbus
