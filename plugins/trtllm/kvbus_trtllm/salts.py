"""The three rules by which releases of the engine turn a salt into the 64-bit id that they hash."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256

from blake3 import blake3

from kvbus_trtllm.options import SaltRule

_MASK, _M = 2**64 - 1, 0xC6A4A7935BD1E995


def _stdhash(data: bytes) -> int:
    """libstdc++'s std::hash<std::string> on 64-bit Linux."""

    def spread(value: int) -> int:
        value &= _MASK
        return value ^ value >> 47

    state = 0xC70F6907 ^ len(data) * _M
    for at in range(0, len(data), 8):
        word = int.from_bytes(data[at : at + 8], "little")
        state = (state ^ (spread(word * _M) * _M if at + 8 <= len(data) else word)) * _M & _MASK
    return spread(spread(state) * _M)


RULES: dict[SaltRule, Callable[[bytes], int]] = {
    "stdhash": _stdhash,
    "sha256": lambda data: int.from_bytes(sha256(data).digest()[:8], "little"),
    "blake3": lambda data: int.from_bytes(blake3(data).digest()[:8], "little"),
}


@lru_cache(1 << 14)
def salt_id(salt: str, rule: SaltRule) -> int:
    return RULES[rule](salt.encode(errors="surrogatepass"))
