"""The events, pages and tokenizing routes with which kvbus's simulated engine passes for vLLM 0.35."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec

from kvbus.plugin import BlocksStored, CacheEvent, Imitation, ServerState
from kvbus_vllm import load
from kvbus_vllm.dialect import RANK_HEADER, RENDER_ROUTES


class VllmImitation(Imitation):
    pages = ("/health", "/version", "/v1/models", "/kv_event_sources", "/metrics")
    tokenizing_routes: ClassVar[Mapping[str, str | None]] = {
        "/tokenize": None,
        **{path: api for api, path in RENDER_ROUTES.items()},
    }
    rank_header = RANK_HEADER

    def page(self, path: str, state: ServerState) -> Any:
        match path:
            case "/version":
                return {"version": "0.35.0"}
            case "/v1/models":
                return _models(state)
            case "/kv_event_sources":
                return _event_sources(state)
            case "/metrics":
                return "".join(_gauges(state))
        return ""

    def tokenized(self, path: str, tokens: Sequence[int]) -> Any:
        if path == "/tokenize":
            return {"count": len(tokens), "tokens": tokens}
        return {"request_id": "render", "sampling_params": {}, "features": None, "token_ids": tokens}

    def encode(self, events: Sequence[CacheEvent], rank: int, timestamp: float) -> bytes:
        encoded = []
        for event in events:
            if isinstance(event, BlocksStored):
                encoded.append(_stored(event))
            else:
                encoded += map(_removed, event.hashes)  # vLLM sends an event for each block
        return msgspec.msgpack.encode([timestamp, encoded, rank])


def _stored(event: BlocksStored) -> dict[str, Any]:
    adapter, salt = event.scope
    extra_keys = [[adapter] if adapter else None] * len(event.hashes)
    if salt and event.parent is None:
        extra_keys[0] = [adapter, salt] if adapter else [salt]
    return {
        "type": "BlockStored",
        "block_hashes": event.hashes,
        "parent_block_hash": event.parent,
        "token_ids": event.tokens,
        "block_size": len(event.tokens) // len(event.hashes),
        "lora_id": event.adapter_id,
        "medium": "GPU",
        "lora_name": adapter,
        "extra_keys": extra_keys,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _removed(block_hash: int) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": [block_hash], "medium": "GPU", "group_idx": 0}


def _models(state: ServerState) -> dict[str, Any]:
    card = {"object": "model", "owned_by": "vllm"}
    adapters = [card | {"id": name, "parent": state.model} for name in state.adapters]
    return {"object": "list", "data": [card | {"id": state.model, "root": state.model}, *adapters]}


def _event_sources(state: ServerState) -> dict[int, Any]:
    def as_bound(endpoint: str) -> str:
        """vLLM binds only an endpoint with a wildcard, so any other would say that the engine connects."""
        return f"tcp://*:{urlsplit(endpoint).port}"

    return {
        number: {
            "enable_kv_cache_events": True,
            "endpoint": as_bound(rank.events),
            "replay_endpoint": rank.replay and as_bound(rank.replay),
        }
        for number, rank in enumerate(state.ranks)
    }


def _gauges(state: ServerState) -> Iterator[str]:
    for number, rank in enumerate(state.ranks):
        label = f'engine="{number}"'
        tokens = (rank.load.capacity_tokens or 0) // state.block_size * state.block_size
        yield f"{load.RUNNING}{{{label}}} {rank.load.running}\n"
        yield f"{load.WAITING}{{{label}}} {rank.load.waiting}\n"
        yield f"{load.KV_USED[0]}{{{label}}} {rank.load.kv_used}\n"
        yield f'{load.CACHE}{{{label},block_size="{state.block_size}",kv_cache_size_tokens="{tokens}"}} 1\n'
