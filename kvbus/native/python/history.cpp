// These keep the GIL, which is what lets the follower's thread and the router's share them.
#include <nanobind/stl/tuple.h>

#include "history/fates.hpp"
#include "history/recency.hpp"
#include "python/convert.hpp"

namespace kvbus {
namespace {

StreamEntries to_entries(const Buffer& hashes, const Buffer& marks, size_t block_tokens) {
    if (hashes.size() != 8 * marks.size()) throw nb::value_error("there must be one mark for each hash");
    return {hashes.data(), marks.data(), marks.size(), Sampling(block_tokens)};
}

}  // namespace

void bind_history(nb::module_& module) {
    nb::class_<PromptBlocks>(module, "PromptBlocks")
        .def("__init__", [](PromptBlocks* self, const Hasher& hasher, nb::handle tokens, uint64_t state, nb::handle pairs,
                            uint32_t block, uint32_t lookahead, uint32_t id_tokens) {
            if (!block || !id_tokens) throw nb::value_error("a block must have at least 1 token");
            const QueryTokens query(tokens);
            const std::vector<Mark> marks = to_marks(pairs);
            new (self) PromptBlocks(hasher, query.prompt(marks), state, block, lookahead, id_tokens);
        })
        .def("__contains__", &PromptBlocks::has)
        .def_prop_ro("last_hash", &PromptBlocks::last)
        .def_prop_ro("end", [](const PromptBlocks& prompt) { return prompt.ends.empty() ? 0 : prompt.ends.back(); });

    nb::class_<BlockFates>(module, "BlockFates")
        .def(nb::init<size_t>())
        .def("note_entries", [](BlockFates& fates, nb::handle hashes, nb::handle marks, uint32_t block_tokens,
                                uint32_t life, uint32_t removal) {
            fates.note_entries(to_entries(Buffer(hashes), Buffer(marks), block_tokens), life, removal);
        })
        .def("note_prompt", &BlockFates::note_prompt)
        .def("recall", &BlockFates::recall)
        .def_prop_ro("bytes", &BlockFates::bytes);

    nb::class_<Recency>(module, "Recency")
        .def("__init__", [](Recency* self, size_t most_blocks, std::vector<double> sizes) {
            if (sizes.empty()) throw nb::value_error("there must be at least one size");
            new (self) Recency(most_blocks, std::move(sizes));
        })
        .def("set_capacity", &Recency::set_capacity)
        .def("hits", &Recency::hits)
        .def("use", &Recency::use)
        .def("use_stored", [](Recency& recency, uint32_t model, nb::handle hashes, nb::handle marks, uint32_t block_tokens) {
            recency.use_stored(model, to_entries(Buffer(hashes), Buffer(marks), block_tokens));
        })
        .def_prop_ro("bytes", &Recency::bytes);
}

}  // namespace kvbus
