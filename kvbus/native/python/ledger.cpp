#include "ledger/ledger.hpp"

#include <cstring>

#include "hash/tokens.hpp"
#include "python/convert.hpp"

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

nb::tuple to_tuple(const Changes& changes) { return nb::make_tuple(to_bytes(changes.hashes), to_bytes(changes.marks)); }

void name(Ledger& ledger, nb::handle hashes, const Tokens& tokens, uint32_t block_size, nb::handle parent,
          const ScopePair& scope, nb::handle media, uint32_t lookahead, std::optional<size_t> nameable) {
    const Natives natives = to_natives(hashes);
    const std::vector<Mark> marks = to_marks(media, tokens.high);
    ledger.name({natives, parent.is_none() ? std::nullopt : std::optional(to_native(parent.ptr())), to_scope(scope),
                 {tokens.low.data(), tokens.size(), marks}, block_size, lookahead, nameable.value_or(natives.size())});
}

Natives find_by_tokens(Ledger& ledger, const Tokens& tokens, nb::handle parent, const ScopePair& scope) {
    const std::vector<Mark> marks = to_marks(nb::tuple(), tokens.high);
    return ledger.find_by_tokens(parent.is_none() ? std::nullopt : std::optional(to_native(parent.ptr())),
                                 to_scope(scope), {tokens.low.data(), tokens.size(), marks});
}

nb::object describe(const Ledger& ledger, nb::handle hash) {
    const Id id = ledger.find(to_native(hash.ptr()));
    if (!id) return nb::none();
    const Block& block = ledger.tree()[id];
    nb::object parent = block.parent ? nb::cast(ledger.tree()[block.parent].native) : nb::none();
    return nb::make_tuple(parent, block.end, !block.unplaced, !block.unplaced && !block.unscoped, ledger.held(id),
                          block.child != 0);
}

Natives descendants(const Ledger& ledger, nb::handle hash, size_t most) {
    Natives found;
    const Id top = ledger.find(to_native(hash.ptr()));
    if (!top) return found;
    ledger.tree().walk(top, [&](Id id) {
        if (id != top && !ledger.tree()[id].retired) found.push_back(ledger.tree()[id].native);
        return found.size() < most;
    });
    return found;
}

}  // namespace

void bind_ledger(nb::module_& module) {
    using nb::arg;
    nb::class_<Ledger>(module, "Ledger")
        .def(nb::init<const Hasher&, size_t, size_t>(), nb::keep_alive<1, 2>())
        .def("name", &name, arg(), arg(), arg(), arg().none(), arg().none(), arg(), arg(), arg().none())
        .def("rescope", [](Ledger& self, nb::handle root, std::pair<uint64_t, uint16_t> scope) {
            self.rescope(to_native(root.ptr()), *to_scope(scope));
        })
        .def("count_back", [](Ledger& self, nb::handle hashes, uint32_t block_size) {
            self.count_back(to_natives(hashes), block_size);
        })
        .def("find", &find_by_tokens, arg(), arg().none(), arg().none())
        .def("rules", [](Ledger& self, uint32_t minimum_hit, uint32_t step, uint32_t gain, bool alone) {
            self.set_rules({minimum_hit, step, gain, alone});
        })
        .def("group", [](Ledger& self, int64_t key, uint8_t kind, uint32_t block_size, uint32_t span, uint32_t sink) {
            self.group(key, {std::min(Need::Kind(kind), Need::kUnknown), block_size, span, sink});
        })
        .def("hold", [](Ledger& self, nb::handle hashes, int64_t group, unsigned tier, bool counted) {
            self.hold(to_natives(hashes), group, to_tier(tier), counted);
        })
        .def("drop", [](Ledger& self, nb::handle hashes, int64_t group, std::optional<unsigned> tier, bool counted) {
            self.drop(to_natives(hashes), group, tier ? std::optional(to_tier(*tier)) : std::nullopt, counted);
        }, arg(), arg(), arg().none(), arg())
        .def("move", [](Ledger& self, nb::handle hashes, int64_t group, unsigned tier) {
            self.move(to_natives(hashes), group, to_tier(tier));
        })
        .def("clear_tier", [](Ledger& self, unsigned tier) { self.clear_tier(to_tier(tier)); })
        .def("clear_adapter", &Ledger::clear_adapter)
        .def("clear", &Ledger::clear)
        .def("lose", &Ledger::lose)
        .def("limit", &Ledger::limit)
        .def("flush", [](Ledger& self) { return to_tuple(self.flush()); })
        .def("snapshot", [](const Ledger& self) { return to_tuple(self.entries().snapshot(self.tree())); })
        .def("save", [](const Ledger& self) { return to_bytes(self.save()); })
        .def("load", [](Ledger& self, nb::handle saved) {
            const Buffer buffer(saved);
            self.load(buffer.data(), buffer.size());
        })
        .def("describe", &describe)
        .def("copies", [](Ledger& self, nb::handle hash, int64_t group, unsigned tier) {
            return self.copies(self.find(to_native(hash.ptr())), group, to_tier(tier));
        })
        .def("descendants", &descendants)
        .def("entries_marked", [](const Ledger& self, uint8_t mark) {
            return mark && mark <= kLeads ? self.entries().count(mark) : 0;
        })
        .def_prop_ro("block_size", &Ledger::block_size)
        .def_prop_ro("lookahead", &Ledger::lookahead)
        .def_prop_ro("count", [](const Ledger& self) { return self.entries().size(); })
        .def_prop_ro("digest", [](const Ledger& self) { return self.entries().digest(); })
        .def_prop_ro("names", [](const Ledger& self) { return self.tree().size(); })
        .def_prop_ro("held", [](const Ledger& self) { return self.counts().held; })
        .def_prop_ro("orphans", [](const Ledger& self) { return self.counts().orphans; })
        .def_prop_ro("unplaced", [](const Ledger& self) { return self.counts().unplaced; })
        .def_prop_ro("unscoped", [](const Ledger& self) { return self.counts().unscoped; })
        .def_prop_ro("forgotten", [](const Ledger& self) { return self.counts().forgotten; })
        .def_prop_ro("bytes", &Ledger::bytes);
}

}  // namespace kvbus
