#include "hash/tokens.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace kvbus {
namespace {

// No message here may quote a token: they reach the log.
[[noreturn]] void refuse(const char* why) { throw std::invalid_argument(why); }

struct MsgpackReader {
    const uint8_t *at, *end;

    uint64_t big_endian(size_t bytes) {
        if (size_t(end - at) < bytes) refuse("the token list is cut short");
        uint64_t value = 0;
        while (bytes--) value = value << 8 | *at++;
        return value;
    }

    bool at_array() const { return at < end && (*at >> 4 == 0x9 || *at == 0xdc || *at == 0xdd); }

    size_t array() {
        if (!at_array()) refuse("the tokens are not a list");
        uint8_t type = *at++;
        size_t count = type < 0xdc ? type & 0xf : big_endian(type == 0xdc ? 2 : 4);
        if (count > size_t(end - at)) refuse("the token list is cut short");
        return count;
    }

    uint64_t token() {
        uint64_t type = big_endian(1);
        if (type < 0x80) return type;
        if (type < 0xcc || type > 0xd3) refuse("a token is negative or not an integer");
        size_t bytes = size_t{1} << (type & 3);
        uint64_t value = big_endian(bytes);
        if (type >= 0xd0 && value >> (8 * bytes - 1)) refuse("a token is negative or not an integer");
        return value;
    }

    // Reads uint16 and uint32 items, the bulk of any prompt, and stops at anything else.
    // Their order is random, so telling them apart must not take a branch.
    size_t common_tokens(uint32_t* out, size_t most) {
        size_t count = 0;
        const uint8_t* p = at;
        for (; count < most && end - p >= 5; ++count) {
            size_t wide = size_t{*p} - 0xcd;
            if (wide > 1) break;
            uint32_t word;
            std::memcpy(&word, p + 1, 4);
            out[count] = __builtin_bswap32(word) >> (16 - 16 * wide);
            p += 3 + 2 * wide;
        }
        at = p;
        return count;
    }
};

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
