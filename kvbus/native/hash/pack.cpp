#include "hash/pack.hpp"

#include <algorithm>
#include <cstring>

#include "hash/msgpack.hpp"

namespace kvbus {
namespace {

using Bytes = const uint8_t*;

constexpr size_t kDeepest = 16;  // the rest of a message that nests deeper is left as it is
constexpr size_t kLongestLeadIn = 72;  // bytes before a removal's hash; a long map is not read again and again
constexpr size_t kShortest = 16;  // items; a shorter array is not worth rewriting
constexpr uint8_t kNil = 0xc0, kArrayOfOne = 0x91;

// The bytes of the MessagePack item at `at`, not counting a container's members. It may be cut short.
size_t item_size(const uint8_t* at, const uint8_t* end) {
    // For types 0xc0 to 0xdf: the bytes after the type, and how many of those give a further length.
    static constexpr uint8_t kFixed[] = {0, 0, 0, 0, 1, 2, 4, 2, 3, 5,  4, 8, 1, 2, 4, 8,
                                         1, 2, 4, 8, 2, 3, 5, 9, 17, 1, 2, 4, 2, 4, 2, 4};
    static constexpr uint8_t kLength[] = {0, 0, 0, 0, 1, 2, 4, 1, 2, 4, 0, 0, 0, 0, 0, 0,
                                          0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 0, 0, 0, 0};
    if (*at >> 5 == 0b101) return 1 + (*at & 31);
    if (*at >> 5 != 0b110) return 1;
    size_t length = 0;
    for (size_t i = 1; i <= kLength[*at & 31] && i < size_t(end - at); ++i) length = length << 8 | at[i];
    return 1 + kFixed[*at & 31] + length;
}

bool is_array(uint8_t type) { return type >> 4 == 0x9 || type == 0xdc || type == 0xdd; }

// Passes over one item, or over a container's header. Gives the number of items in that container.
uint64_t step(Bytes& at, Bytes end) {
    const Bytes start = at;
    at += std::min<size_t>(item_size(at, end), end - at);
    if (*start >> 5 == 0b100) return (*start & 15) << !is_array(*start);
    if (*start < 0xdc || *start > 0xdf) return 0;
    uint64_t count = 0;
    for (Bytes byte = start + 1; byte < at; ++byte) count = count << 8 | *byte;
    return count << !is_array(*start);
}

bool is_string(Bytes at, Bytes end, std::string_view text) {
    return !text.empty() && *at == (0xa0 | text.size()) && size_t(end - at) > text.size() &&
           !std::memcmp(at + 1, text.data(), text.size());
}

// Integers that all fit uint64, or all fit int64.
struct Hashes {
    std::vector<uint64_t> values;
    bool is_signed = false, is_unsigned = false;

    // Reads one more and passes over it, or says that there is no such integer here.
    bool read(Bytes& at, Bytes end) {
        if (at == end) return false;
        const uint8_t type = *at;
        const bool is_small = type < 0x80 || type >= 0xe0;
        const size_t bytes = is_small ? 0 : size_t{1} << (type & 3);
        if (!is_small && (type < 0xcc || type > 0xd3 || size_t(end - at) <= bytes)) return false;
        uint64_t value = int8_t(type);
        if (!is_small) {
            if (end - at > 8) std::memcpy(&value, at + 1, 8);  // a copy of a fixed size needs no call
            else std::memcpy(&value, at + 1, bytes);
            value = __builtin_bswap64(value);
            value = type >= 0xd0 ? int64_t(value) >> (64 - 8 * bytes) : value >> (64 - 8 * bytes);
        }
        // Half of all hashes have their top bit set, so this must not branch on it.
        const bool negative = (value >> 63) & (type != 0xcf), large = (value >> 63) & (type == 0xcf);
        if ((negative & is_unsigned) | (large & is_signed)) return false;
        is_signed |= negative, is_unsigned |= large;
        values.push_back(value);
        at += 1 + bytes;
        return true;
    }
};

class Packer {
public:
    explicit Packer(std::string_view message)
        : at_(reinterpret_cast<Bytes>(message.data())), end_(at_ + message.size()), copied_(at_) {
        out_.reserve(message.size() + message.size() / 2);
    }

    std::string run(const PackingKeys& keys) {
        for (Bytes previous = at_; at_ < end_ && open_.size() < kDeepest;) {
            while (!open_.empty() && !open_.back().left) open_.pop_back();
            if (!open_.empty()) --open_.back().left;
            const Bytes item = at_;
            if (const uint64_t count = step(at_, end_)) open_.push_back({item, out_.size() + (item - copied_), count});

            const bool has_array = at_ < end_ && is_array(*at_) && !open_.empty() && open_.back().left;
            if (has_array && rewrite_array(previous, item, keys)) --open_.back().left;
            previous = item;
        }
        return std::move(copy_to(end_));
    }

private:
    // A container that is being read.
    struct Open {
        Bytes header;
        size_t header_in_output;
        uint64_t left;  // its items that have not been begun
    };

    // Each of the next five looks at the array at `at_`. If it rewrites that, it moves past it and returns true.

    bool rewrite_array(Bytes before_key, Bytes key, const PackingKeys& keys) {
        if (is_string(key, end_, keys.tokens)) return pack_tokens();
        if (is_string(key, end_, keys.nils)) return empty_nils();
        if (!is_string(key, end_, keys.hashes)) return false;
        return *at_ == kArrayOfOne && is_string(before_key, end_, keys.removal) ? join_removals() : pack_hashes();
    }

    bool pack_tokens() {
        MsgpackReader reader{at_, end_};
        if (!reader.short_tokens(tokens_)) return false;
        return put_packed(kPackedTokens, tokens_), skip_to(reader.at);
    }

    bool pack_hashes() {
        Bytes at = at_;
        const uint64_t count = step(at, end_);
        if (count < kShortest) return false;
        Hashes hashes;
        hashes.values.reserve(std::min<size_t>(count, end_ - at));
        while (hashes.values.size() < count)
            if (!hashes.read(at, end_)) return false;
        return put_packed(hashes), skip_to(at);
    }

    bool empty_nils() {
        Bytes at = at_;
        const uint64_t count = step(at, end_);
        if (count < kShortest || count > size_t(end_ - at)) return false;
        if (size_t(std::count(at, at + count, kNil)) != count) return false;
        copy_to(at_).append("\x90");
        return skip_to(at + count);
    }

    // Takes in the hashes of the following maps, for as long as their other bytes are the same as this one's.
    bool join_removals() {
        if (open_.size() < 2) return false;
        const Open& event = open_.back();
        Open& events = open_[open_.size() - 2];
        if (is_array(*event.header) || event.left % 2 == 0 || !is_array(*events.header)) return false;

        Hashes hashes;
        Bytes at = at_ + 1;
        const size_t before = at - event.header;
        if (before > kLongestLeadIn || !hashes.read(at, end_)) return false;
        Bytes tail = at;
        uint64_t left = event.left - 1;
        for (; left && at < end_; --left) left += step(at, end_);
        const size_t after = at - tail;
        while (!left && hashes.values.size() <= events.left && size_t(end_ - at) > before) {
            Bytes next = at + before;
            if (std::memcmp(at, event.header, before) || !hashes.read(next, end_)) break;
            if (size_t(end_ - next) < after || std::memcmp(next, tail, after)) {
                hashes.values.pop_back();
                break;
            }
            tail = next, at = next + after;
        }
        if (hashes.values.size() == 1) return false;
        put_packed(hashes);
        shorten(events, hashes.values.size() - 1);
        return skip_to(tail);  // the last map's tail serves for them all
    }

    // Lowers the count in an array's header, which has been written already.
    void shorten(Open& array, uint64_t by) {
        array.left -= by;
        char* header = &out_[array.header_in_output];
        const size_t size = item_size(array.header, end_);
        uint64_t value = 0;
        for (size_t i = 0; i < size; ++i) value = value << 8 | uint8_t(header[i]);
        value -= by;
        for (size_t i = size; i--; value >>= 8) header[i] = char(value);
    }

    void put_packed(const Hashes& hashes) {
        put_packed(hashes.is_signed ? kPackedSignedHashes : kPackedHashes, hashes.values);
    }

    template <class T>
    void put_packed(char type, const std::vector<T>& values) {
        const uint32_t bytes = __builtin_bswap32(uint32_t(sizeof(T) * values.size()));
        copy_to(at_).append("\xc9").append(reinterpret_cast<const char*>(&bytes), 4).append(1, type);
        out_.append(reinterpret_cast<const char*>(values.data()), sizeof(T) * values.size());
    }

    std::string& copy_to(Bytes at) { return out_.append(reinterpret_cast<const char*>(copied_), at - copied_); }
    bool skip_to(Bytes at) { return copied_ = at_ = at, true; }

    Bytes at_, end_, copied_;  // all before `copied_` is in the output
    std::string out_;
    std::vector<Open> open_;
    std::vector<uint32_t> tokens_;
};

}  // namespace

std::string pack_msgpack(std::string_view message, const PackingKeys& keys) { return Packer(message).run(keys); }

}  // namespace kvbus
