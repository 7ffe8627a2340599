#include "python/batch.hpp"

#include <cctype>
#include <string_view>

namespace kvbus {
namespace {

const std::vector<Mark> kNoMarks;

const uint64_t* words(const Buffer& buffer) { return static_cast<const uint64_t*>(buffer.view.buf); }

}  // namespace

BatchArguments::BatchArguments(nb::handle tokens, nb::handle offsets, nb::handle states, nb::handle media)
    : states_(states) {
    if (offsets.is_none()) read_separate(tokens);
    else read_flat(tokens, offsets);

    const size_t rows = batch.prompts.size();
    batch.states = words(states_);
    batch.scopes = rows ? states_.size() / 8 / rows : 0;

    const Buffer marks(media);
    for (size_t i = 0; i + 3 <= marks.size() / 8; i += 3)
        batch.prompts.at(words(marks)[i]).marks.push_back({words(marks)[i + 1], reduce(words(marks)[i + 2])});
}

void BatchArguments::read_separate(nb::handle prompts) {
    for (nb::handle tokens : prompts) {
        const Prompt prompt = separate_.emplace_back(tokens).prompt(kNoMarks);
        batch.prompts.push_back({prompt.tokens, prompt.size, Batch::Row::kUint32});
    }
}

void BatchArguments::read_flat(nb::handle tokens, nb::handle offsets) {
    const Buffer& flat = flat_.emplace(tokens, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
    const size_t width = flat.view.itemsize;
    if (width != 4 && width != 8) throw nb::type_error("flat tokens must have 32 or 64 bits");
    const bool is_signed = std::islower(std::string_view(flat.view.format).back());
    const auto type = width == 8 ? Batch::Row::kWide : is_signed ? Batch::Row::kInt32 : Batch::Row::kUint32;
    const Buffer bounds(offsets);
    for (size_t i = 1; i < bounds.size() / 8; ++i) {
        const uint64_t start = words(bounds)[i - 1], end = words(bounds)[i];
        if (start > end || end > flat.size() / width) throw nb::value_error("an offset is outside the tokens");
        batch.prompts.push_back({flat.data() + start * width, end - start, type});
    }
}

std::pair<nb::bytes, nb::bytes> flatten(nb::handle prompts) {
    std::deque<QueryTokens> read;
    std::vector<uint64_t> offsets{0};
    for (nb::handle tokens : prompts)
        offsets.push_back(offsets.back() + read.emplace_back(tokens).prompt(kNoMarks).size);
    auto flat = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, Py_ssize_t(4 * offsets.back())));
    if (!flat.ptr()) throw nb::python_error();
    auto* out = reinterpret_cast<uint32_t*>(PyBytes_AS_STRING(flat.ptr()));
    for (const QueryTokens& tokens : read)
        out = std::copy_n(tokens.prompt(kNoMarks).tokens, tokens.prompt(kNoMarks).size, out);
    return {flat, to_bytes(offsets)};
}

}  // namespace kvbus
