#include "index/index.hpp"

#include "python/answers.hpp"
#include "python/batch.hpp"
#include "python/convert.hpp"

namespace kvbus {
namespace {

// The index, with each worker's name ready to be a key of an answer.
struct NamedIndex {
    const Hasher& hasher;
    Index index;
    std::vector<nb::object> names;  // null for a free number
    uint64_t closures = 0;
    std::vector<uint64_t> closed_at;  // `closures`, just after each number was last closed
    mutable AnswerMaker answer_maker;

    explicit NamedIndex(const Hasher& hasher) : hasher(hasher) {}

    uint32_t open(nb::str name, size_t expected) {
        const size_t number = std::find_if(names.begin(), names.end(), [](auto& n) { return !n; }) - names.begin();
        index.open(uint32_t(number), expected);
        if (number == names.size()) names.emplace_back(), closed_at.emplace_back();
        names[number] = name;
        return uint32_t(number);
    }

    void close(uint32_t worker) {
        index.close(worker);
        names.at(worker).reset();
        closed_at[worker] = ++closures;
    }

    void apply(uint32_t worker, nb::handle hashes, nb::handle marks) {
        const Buffer packed(hashes), marked(marks);
        if (packed.size() != 8 * marked.size()) throw nb::value_error("there is not one mark for each hash");
        std::optional<nb::gil_scoped_release> released;
        if (marked.size() > 1024) released.emplace();  // getting the GIL back can take longer than a small update
        index.apply(worker, packed.data(), marked.data(), marked.size());
    }

    std::vector<Hit> search(nb::handle tokens, uint64_t first_state, nb::handle media, Question question) const {
        if (question.fastest > question.slowest || question.slowest >= kTiers)
            throw nb::value_error("there is no such tier");
        const QueryTokens query(tokens);
        const std::vector<Mark> marks = to_marks(media);
        const Prompt prompt = query.prompt(marks);
        PrefixHashes prefixes(hasher, prompt, reduce(first_state));
        return search(prefixes, question);
    }

    template <class PrefixHashes>
    std::vector<Hit> search(PrefixHashes& prefixes, Question question) const {
        std::vector<Hit> hits;
        const uint64_t before = closures;
        {
            nb::gil_scoped_release released;  // or a tight loop of queries would starve the ingest thread
            index.match(prefixes, question, hits);
        }
        if (closures != before) {  // a number may have passed to another worker meanwhile
            hits.clear();
            index.match(prefixes, question, hits);
        }
        return hits;
    }

    nb::dict match(nb::handle tokens, uint64_t first_state, nb::handle media, uint8_t tier) const {
        std::vector<Hit> hits = resumable(search(tokens, first_state, media, {tier, tier, true}), tier);
        return answer_maker.make(std::move(hits), names, closures, nb::int_(tier),
                                 [tier](const Hit& hit) { return nb::int_(hit.tokens[tier]); });
    }

    nb::dict survey(nb::handle tokens, uint64_t first_state, nb::handle media, bool reserve, nb::handle make) const {
        return surveyed(search(tokens, first_state, media, {0, kTiers - 1, reserve}), make);
    }

    nb::dict survey_hashes(nb::handle packed, uint32_t step, uint32_t length, bool reserve, nb::handle make) const {
        const Buffer buffer(packed);
        if (!step || buffer.size() != size_t{8} * (length / step))
            throw nb::value_error("there is not one hash for each whole block of the prompt's length");
        std::vector<uint64_t> hashes(length / step);
        std::copy_n(buffer.data(), buffer.size(), reinterpret_cast<uint8_t*>(hashes.data()));
        const GivenPrefixes prefixes{hashes, step, length};
        return surveyed(search(prefixes, {0, kTiers - 1, reserve}), make);
    }

    void match_batch(nb::handle tokens, nb::handle offsets, nb::handle states, nb::handle media, nb::dict columns,
                     nb::handle out, size_t threads) const {
        const BatchArguments arguments(tokens, offsets, states, media);
        const Buffer cells(out, PyBUF_CONTIG);
        Answers answers{static_cast<int32_t*>(cells.view.buf), arguments.batch.prompts.size(), columns.size()};
        if (cells.size() != sizeof(int32_t) * answers.rows * answers.width)
            throw nb::value_error("there is not one cell for each prompt and worker");
        for (const nb::object& name : names) {
            const size_t column = name && columns.contains(name) ? nb::cast<size_t>(columns[name]) : answers.width;
            answers.columns.push_back(column);
        }
        const uint64_t before = closures;
        {
            nb::gil_scoped_release released;
            kvbus::match_batch(index, hasher, arguments.batch, answers, threads);
        }
        for (uint32_t number = 0; number < answers.columns.size(); ++number)
            if (closed_at[number] > before)  // the number may have passed to another worker meanwhile
                for (size_t row = 0; row < answers.rows; ++row) answers.set(row, number, 0);
    }

    nb::dict surveyed(std::vector<Hit> hits, nb::handle make) const {
        if (!make.is_none()) hits = resumable(std::move(hits), kTiers - 1);
        return answer_maker.make(std::move(hits), names, closures, make, [make](const Hit& hit) -> nb::object {
            const uint32_t* tokens = hit.tokens;
            if (make.is_none()) return nb::make_tuple(tokens[0], tokens[1], tokens[2], tokens[3], hit.reach);
            return make(tokens[0], tokens[1], tokens[2], tokens[3]);
        });
    }

    static std::vector<Hit> resumable(std::vector<Hit> hits, uint8_t tier) {
        hits.erase(std::remove_if(hits.begin(), hits.end(), [tier](auto& hit) { return !hit.tokens[tier]; }), hits.end());
        return hits;
    }
};

}  // namespace

void bind_index(nb::module_& module) {
    using nb::arg;
    nb::class_<NamedIndex>(module, "Index")
        .def(nb::init<const Hasher&>(), nb::keep_alive<1, 2>())
        .def("open", &NamedIndex::open)
        .def("close", &NamedIndex::close)
        .def("show", [](NamedIndex& self, uint32_t worker, uint32_t block_size, uint32_t lookahead, uint32_t reserve,
                        bool whole_prompts) { self.index.show(worker, {block_size, lookahead, reserve, whole_prompts}); },
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg() = false)
        .def("hide", [](NamedIndex& self, uint32_t worker) { self.index.hide(worker); })
        .def("apply", &NamedIndex::apply)
        .def("count", [](const NamedIndex& self, uint32_t worker) { return self.index.count(worker); })
        .def("digest", [](const NamedIndex& self, uint32_t worker) { return self.index.digest(worker); })
        .def("bytes", [](const NamedIndex& self, uint32_t worker) { return self.index.bytes(worker); })
        .def("match", &NamedIndex::match, arg().none(), arg(), arg(), arg())
        .def("survey", &NamedIndex::survey, arg().none(), arg(), arg(), arg(), arg("make") = nb::none())
        .def("survey_hashes", &NamedIndex::survey_hashes, arg(), arg(), arg(), arg(), arg("make") = nb::none())
        .def("match_batch", &NamedIndex::match_batch, arg(), arg().none(), arg(), arg(), arg(), arg(), arg());
    module.def("flatten", &flatten);
}

}  // namespace kvbus
