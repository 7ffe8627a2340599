#include "hash/tokens.hpp"

#include <algorithm>
#include <cstring>

#include "hash/msgpack.hpp"
#include "hash/pack.hpp"

namespace kvbus {
namespace {

// Finds its way through JSON that a decoder has checked. It is safe on any bytes, but is no validator.
struct JsonReader {
    const char *at, *end;

    char peek() {
        while (at < end && uint8_t(*at) <= ' ') ++at;
        if (at == end) refuse("the token list is cut short");
        return *at;
    }

    bool take(char wanted) { return peek() == wanted && ++at; }

    void expect(char wanted) {
        if (!take(wanted)) refuse("the tokens are not a list of objects");
    }

    // Passes over this text if it comes next.
    bool take(std::string_view text) {
        if (size_t(end - at) < text.size() || std::memcmp(at, text.data(), text.size())) return false;
        return at += text.size();
    }

    std::string_view string() {
        expect('"');
        const char* start = at;
        while (at < end && *at != '"') at += *at == '\\' && end - at > 1 ? 2 : 1;
        expect('"');
        return {start, size_t(at - 1 - start)};
    }

    void skip_value() {
        for (size_t depth = 0;;) {
            const char next = peek();
            if (!depth && (next == ',' || next == '}' || next == ']')) return;
            depth += (next == '{' || next == '[') - (next == '}' || next == ']');
            if (next == '"') string();
            else ++at;
        }
    }

    uint64_t token() {
        peek();
        const char* start = at;
        uint64_t value = 0;
        for (; at < end && uint8_t(*at - '0') < 10; ++at) value = value * 10 + uint8_t(*at - '0');
        if (at - start > 19) refuse("a token has more than 63 bits");
        if (at == start || (at < end && (*at == '.' || (*at | 0x20) == 'e')))
            refuse("a token is negative or not an integer");
        return value;
    }

    // Reads an object up to the value of `field`.
    void enter(std::string_view field) {
        expect('{');
        while (peek() != '}') {
            const bool found = string() == field;
            expect(':');
            if (found) return;
            skip_value();
            take(',');
        }
        refuse("a token lacks its id");
    }

    // Reads from the end of a value to the end of its object.
    void leave() {
        while (take(',')) string(), expect(':'), skip_value();
        expect('}');
    }
};

void set(Tokens& tokens, size_t position, uint64_t token) {
    if (token >> 63) refuse("a token has more than 63 bits");
    tokens.low[position] = uint32_t(token);
    if (token >> 32) tokens.high.push_back({position, token >> 32 << 32});
}

}  // namespace

Tokens Tokens::from_msgpack(const uint8_t* data, size_t size) {
    MsgpackReader reader{data, data + size};
    Tokens tokens;
    if (size >= 6 && data[0] == 0xc9 && data[5] == kPackedTokens && size % 4 == 2) {
        tokens.low.resize((size - 6) / 4);
        std::copy(data + 6, data + size, reinterpret_cast<uint8_t*>(tokens.low.data()));
        return tokens;
    }
    size_t count = reader.array();
    tokens.paired = count && reader.at_array();
    if (tokens.paired) {
        for (size_t i = 0; i < count; ++i) {
            if (reader.array() != 2) refuse("a token pair does not have two members");
            uint64_t first = reader.token();
            if (i == 0) tokens.push(first);
            if (first != tokens.at(i)) refuse("token pairs do not overlap");
            tokens.push(reader.token());
        }
        return tokens;
    }
    tokens.low.resize(count);
    for (size_t i = 0; (i += reader.common_tokens(tokens.low.data() + i, count - i)) < count; ++i)
        set(tokens, i, reader.token());
    return tokens;
}

void Tokens::append_json(std::string_view json, std::string_view field) {
    JsonReader reader{json.data(), json.data() + json.size()};
    reader.expect('[');
    if (reader.take(']')) return;
    reader.enter(field);
    // The text from one token to the next is nearly always the same, so it is compared rather than parsed.
    std::string_view between;
    for (;;) {
        push(reader.token());
        if (!between.empty() && reader.take(between)) continue;
        const char* start = reader.at;
        reader.leave();
        if (!reader.take(',')) return reader.expect(']');
        reader.enter(field);
        between = {start, size_t(reader.at - start)};
    }
}

uint64_t Tokens::at(size_t position) const {
    auto mark = std::partition_point(high.begin(), high.end(), [&](const Mark& m) { return m.position < position; });
    return low[position] | (mark != high.end() && mark->position == position ? mark->value : 0);
}

void Tokens::push(uint64_t token) {
    low.push_back(0);
    set(*this, low.size() - 1, token);
}

Tokens Tokens::slice(size_t from, size_t to) const {
    Tokens part;
    part.low.assign(low.begin() + from, low.begin() + to);
    for (const Mark& mark : high)
        if (mark.position >= from && mark.position < to) part.high.push_back({mark.position - from, mark.value});
    return part;
}

}  // namespace kvbus
