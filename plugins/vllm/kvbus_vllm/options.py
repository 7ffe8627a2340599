"""The keys of a vLLM worker's [worker.options]."""

import re
from typing import Annotated, Literal, TypeAlias

import msgspec

HashAlgorithm: TypeAlias = Literal["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]

LEASE_SECONDS = 30.0  # the default of `kv_lease_duration`


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """None means that a value is not known. `minimum_hit` and the last four answer the questions in `doubts`.

    Attributes:
        tap: Whether the events are those of kvbus's tap, which discovery finds out. If so, no other option is
            needed.
        version: The release, such as "0.22.1". It is discovered, or inferred from the shape of the events. A
            release after 0.36.0 is an `estimate` until 32 reported hits agree, or this is "0.36.0".
        eagle: Before 0.35, whether the engine gives up its last matching block, as with EAGLE. `kvbus doctor
            --probe` measures it.
        count_copies: Set it to false if requests with `kv_cache_report_mode: "full"` can bypass kvbus's
            routers, as their repeated stores look like further copies.
        chunk_size: The model's `attention_chunk_size`, in tokens, which is 8192 for Llama 4. No probe can
            measure it.
        offload_chunk_size: The tokens in an offloaded chunk, if that is several blocks. By default it is
            inferred.
        adapters: Each adapter's `lora_id` by its name, for releases before 0.14.
        hash_algo: The engine's hash algorithm. For a model with no full attention, the bridge tries all four.
        hash_seed: The engine's `PYTHONHASHSEED`. Before 0.29, and with xxhash, the seed is random unless that
            variable is set.
        adapter_path: The adapter's path, for `kvbus hash` only.
        lookahead: The tokens after a block that its hash includes, for `kvbus hash` only.
        minimum_hit: The longest hit that the engine drops, as for DeepSeek-V4.1, or 0. `kvbus doctor --probe`
            measures it.
        salts: The cache salts in use, for a model with no full attention.
        adapter_paths: Each adapter's path by its name, for such a model, if `/v1/models` does not give it.
        speculative: Whether the engine drafts tokens by any method. It is discovered.
        kv_lease_duration: The seconds for which this prefill worker keeps a prompt's blocks, if that is not
            vLLM's default of 30.
        drafter_window: Whether a sliding window belongs to a DFlash or DSpark drafter.
        batch_invariant: Whether a Mamba model runs under `VLLM_BATCH_INVARIANT=1`. `kvbus doctor --probe`
            measures it.
        silent_tiers: Whether a KV connector loads blocks that it never announced, as from files, a peer or a
            shared store.
        offload_loads: Whether the offload tier loads blocks, which it does not with `access_mode = "write"`.
    """

    tap: bool = False
    version: str | None = None
    eagle: bool | None = None
    count_copies: bool = True
    chunk_size: _Size | None = None
    offload_chunk_size: _Size | None = None
    adapters: dict[str, int] = {}

    hash_algo: HashAlgorithm = "sha256"
    hash_seed: str | None = None
    adapter_path: str | None = None
    lookahead: Annotated[int, msgspec.Meta(ge=0)] = 0

    minimum_hit: Annotated[int, msgspec.Meta(ge=0, le=2**24)] | None = None
    salts: Annotated[tuple[str, ...], msgspec.Meta(max_length=1024)] = ()
    adapter_paths: dict[str, str] = {}
    speculative: bool | None = None
    kv_lease_duration: Annotated[float, msgspec.Meta(ge=1, le=86_400)] | None = None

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
