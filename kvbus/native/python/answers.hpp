// Turns a search's hits into a dict by the workers' names.
#pragma once

#include "index/index.hpp"
#include "python/convert.hpp"

namespace kvbus {

// Prompts that share a system prompt match the same workers, and nearly all of those by as many tokens. Copying a dict
// is several times as quick as filling one, so the latest answers are kept, and only the values that differ are set.
//
// It needs the GIL. Making or freeing a Python object can let another thread run, and so close a worker or ask too.
class AnswerMaker {
public:
    // `value_of` gives a hit's value, which must be immutable. `kind` stands for that function.
    // `closures` must change whenever a worker's number loses its name.
    template <class ValueOf>
    nb::dict make(std::vector<Hit> hits, const std::vector<nb::object>& names, uint64_t closures, nb::handle kind,
                  ValueOf value_of) {
        if (hits.empty()) return {};
        Kept& place = kept_[(hits.size() + 3 * hits.front().worker + 5 * hits.back().worker) % std::size(kept_)];
        Kept kept = std::exchange(place, {});
        const bool fits = kept.closures == closures && kept.kind.is(kind) &&
                          std::equal(hits.begin(), hits.end(), kept.hits.begin(), kept.hits.end(),
                                     [](const Hit& a, const Hit& b) { return a.worker == b.worker; });
        std::vector<std::pair<nb::object, const Hit*>> changes;
        changes.reserve(hits.size());
        for (size_t i = 0; i < hits.size(); ++i)
            if (!fits || !hits[i].counts_equal(kept.hits[i])) changes.emplace_back(names[hits[i].worker], &hits[i]);

        const nb::object answer = fits ? kept.answer : nb::dict();
        std::pair<const Hit*, nb::object> values[13] = {};  // by reach; a prime, as block sizes are powers of two
        for (const auto& [name, hit] : changes) {
            auto& [like, value] = values[hit->reach % std::size(values)];
            if (!like || !like->counts_equal(*hit)) like = hit, value = value_of(*hit);
            if (PyDict_SetItem(answer.ptr(), name.ptr(), value.ptr())) throw nb::python_error();
        }
        PyObject* copy = PyDict_Copy(answer.ptr());
        if (!copy) throw nb::python_error();
        kept = std::exchange(place, {std::move(hits), closures, nb::borrow(kind), answer});
        return nb::steal<nb::dict>(copy);
    }

private:
    struct Kept {
        std::vector<Hit> hits;
        uint64_t closures = 0;
        nb::object kind, answer;
    };

    Kept kept_[7];
};

}  // namespace kvbus
