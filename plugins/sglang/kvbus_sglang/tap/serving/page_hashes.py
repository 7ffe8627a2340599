"""The tap's hashes for pages. SGLang's own may leave out the `extra_key`, so a digest of that is mixed in."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np

from kvbus_sglang import native_hash
from kvbus_sglang.tap.node_hashes import NodeHashes, Scope


@lru_cache(1024)
def key_of(extra_key: str | None) -> int:
    if extra_key is None:
        return 0
    digest = blake2b(extra_key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def packed(hashes: Sequence[int], key: int = 0) -> bytes:
    return np.asarray(np.array(hashes, np.int64) ^ key, "<i8").tobytes()


class KeyedNodeHashes(NodeHashes):
    """Gives a node's pages the hashes that `tree_events` does."""

    def _scoped(self, node: Any, scope: Scope, pages: slice) -> list[int]:
        if self._in_python:
            hashes = native_hash.from_hex(self._core.node_by_id(node).event_hash_value[pages])
        else:
            hashes = self._from_rust(node, pages)
        key = key_of(scope[0])
        return [each ^ key for each in hashes]
