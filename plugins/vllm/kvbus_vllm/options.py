"""The keys of a vLLM worker's [worker.options]. docs/vllm.md explains them."""

import re
from typing import Annotated, Literal, TypeAlias

import msgspec

HashAlgorithm: TypeAlias = Literal["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]

LEASE_SECONDS = 30.0  # the default of `kv_lease_duration`


class Options(msgspec.Struct, frozen=True, kw_only=True):
    tap: bool = False  # whether the events are those of kvbus's tap. Discovery sets it
    version: str | None = None
    eagle: bool | None = None
    count_copies: bool = True
    chunk_size: _Size | None = None
    offload_chunk_size: _Size | None = None
    adapters: dict[str, int] = {}

    # These say how vLLM hashes. The last two are only for `kvbus hash`.
    hash_algo: HashAlgorithm = "sha256"
    hash_seed: str | None = None
    adapter_path: str | None = None
    lookahead: Annotated[int, msgspec.Meta(ge=0)] = 0

    minimum_hit: Annotated[int, msgspec.Meta(ge=0, le=2**24)] | None = None
    salts: Annotated[tuple[str, ...], msgspec.Meta(max_length=1024)] = ()
    adapter_paths: dict[str, str] = {}
    speculative: bool | None = None  # whether the engine drafts tokens by any method, EAGLE or not
    kv_lease_duration: Annotated[float, msgspec.Meta(ge=1, le=86_400)] | None = None

    # These answer the questions in `doubts`, as `minimum_hit` does. None means that the answer is not known.
    drafter_window: bool | None = None
    batch_invariant: bool | None = None
    silent_tiers: bool | None = None
    offload_loads: bool | None = None

    def older_than(self, minor: int) -> bool | None:
        """Whether the release is before 0.`minor`, or None if the release is not known."""
        numbers = re.match(r"v?(\d+)\.(\d+)", self.version or "")
        # A build from a checkout with no tags calls itself 0.1.dev or 0.0.0.
        if not numbers or (release := (int(numbers[1]), int(numbers[2]))) < (0, 2):
            return None
        return release < (0, minor)
