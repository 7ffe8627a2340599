#include <nanobind/stl/string_view.h>

#include "hash/lift.hpp"
#include "hash/pack.hpp"
#include "hash/tokens.hpp"
#include "python/convert.hpp"

namespace kvbus {
namespace {

nb::bytes block_hashes(const Hasher& hasher, nb::handle tokens, size_t block_size, uint64_t state, nb::handle pairs) {
    if (!block_size) throw nb::value_error("the block size must be at least 1");
    const QueryTokens query(tokens);
    const std::vector<Mark> marks = to_marks(pairs);
    const Prompt prompt = query.prompt(marks);
    std::vector<uint64_t> hashes(prompt.size / block_size);
    for (size_t i = 0; i < hashes.size(); ++i) {
        state = hasher.extend(reduce(state), prompt, i * block_size, (i + 1) * block_size);
        hashes[i] = hasher.finish(state);
    }
    return to_bytes(hashes);
}

void extend(Tokens& tokens, nb::iterable more) {
    for (nb::handle item : more) {
        uint64_t token;
        if (!nb::try_cast(item, token, false) || token >> 63)
            throw nb::value_error("a token is not an integer of 0 to 63 bits");
        tokens.push(token);
    }
}

std::pair<Tokens, std::vector<size_t>> from_json(nb::iterable arrays, const std::string& field) {
    Tokens tokens;
    std::vector<size_t> counts;
    for (nb::handle array : arrays) {
        const Buffer buffer(array);
        const size_t before = tokens.size();
        tokens.append_json({reinterpret_cast<const char*>(buffer.data()), buffer.size()}, field);
        counts.push_back(tokens.size() - before);
    }
    return {std::move(tokens), std::move(counts)};
}

nb::bytes pack(nb::handle raw, std::string_view tokens, std::string_view hashes, std::string_view nils,
               std::string_view removal) {
    const Buffer buffer(raw);
    const std::string packed = pack_msgpack(buffer.text(), {tokens, hashes, nils, removal});
    return nb::bytes(packed.data(), packed.size());
}

}  // namespace

void bind_hash(nb::module_& module) {
    nb::class_<Hasher>(module, "Hasher")
        .def(nb::init<uint64_t, uint64_t, uint64_t, const std::string&>())
        .def_static("paths", &Hasher::paths)
        .def("block_hashes", &block_hashes, nb::arg().none(), nb::arg(), nb::arg(), nb::arg());

    module.def("lift_json", [](nb::handle raw, const std::string& key) {
        const Buffer buffer(raw);
        const Lifted found = lift_json(buffer.text(), key);
        return nb::make_tuple(to_bytes(found.tokens), found.from, found.to);
    });

    nb::class_<Tokens>(module, "Tokens",
                       "Token ids of up to 63 bits, held in native memory. Bad input raises ValueError.")
        .def("__init__", [](Tokens* self, nb::iterable items) {
            Tokens tokens;
            extend(tokens, items);
            new (self) Tokens(std::move(tokens));
        })
        .def_static("from_msgpack", [](nb::handle raw) {
            const Buffer buffer(raw);
            return Tokens::from_msgpack(buffer.data(), buffer.size());
        })
        .def_static("from_json", &from_json)
        .def_static("pack_msgpack", &pack, nb::arg(), nb::arg(), nb::kw_only(), nb::arg("hashes") = "",
                    nb::arg("nils") = "", nb::arg("removal") = "")
        .def_ro("paired", &Tokens::paired)
        .def("__len__", &Tokens::size)
        .def("extend", &extend)
        .def("slice", [](const Tokens& tokens, size_t from, size_t to) {
            to = std::min(to, tokens.size());
            return tokens.slice(std::min(from, to), to);
        })
        .def("tolist", [](const Tokens& tokens) {
            std::vector<uint64_t> all(tokens.low.begin(), tokens.low.end());
            for (const Mark& mark : tokens.high) all[mark.position] |= mark.value;
            return all;
        });
}

}  // namespace kvbus
