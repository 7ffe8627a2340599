import re
from typing import Annotated, Literal

import msgspec

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """See docs/vllm.md."""

    version: str | None = None
    eagle: bool | None = None
    count_copies: bool = True
    chunk_size: _Size | None = None
    offload_chunk_size: _Size | None = None
    adapters: dict[str, int] = {}

    # For `kvbus hash` alone. The bridge treats native hashes as opaque.
    hash_algo: Literal["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"] = "sha256"
    hash_seed: str | None = None
    adapter_path: str | None = None
    lookahead: Annotated[int, msgspec.Meta(ge=0)] = 0

    def older_than(self, minor: int) -> bool | None:
        """Whether the release is before 0.`minor`; None if that is not known."""
        numbers = re.match(r"v?(\d+)\.(\d+)", self.version or "")
        # A build from a checkout with no tags calls itself 0.1.dev or 0.0.0.
        if not numbers or (release := (int(numbers[1]), int(numbers[2]))) < (0, 2):
            return None
        return release < (0, minor)
