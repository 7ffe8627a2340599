// Rewrites a MessagePack message in one pass, so that the general decoder need not make a Python object for each
// token, hash and removal. It refuses nothing: what it does not recognise it leaves for that decoder to judge.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kvbus {

// MessagePack extension types for little-endian arrays of uint32, uint64 and int64.
constexpr char kPackedTokens = 'T', kPackedHashes = 'Q', kPackedSignedHashes = 'q';

// What to look for. `Tokens.pack_msgpack` in _native.pyi explains each. An empty one is not looked for.
struct PackingKeys {
    std::string_view tokens, hashes, nils, removal;
};

std::string pack_msgpack(std::string_view message, const PackingKeys& keys);

}  // namespace kvbus
