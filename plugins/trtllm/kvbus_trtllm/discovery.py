"""What a running TensorRT-LLM server says about itself."""

from typing import get_args

import msgspec

from kvbus.plugin import Deployment, Http, context_length_in, models_owner
from kvbus_trtllm import releases
from kvbus_trtllm.options import HashAlgo, Options


async def recognizes(http: Http) -> bool:
    if owner := await models_owner(http):
        return owner == "tensorrt_llm"
    server = await http.json("/server_info") or {}
    return any(key in server for key in ("kv_cache_hash_algo", "tokens_per_block", "disaggregated_params"))


async def discover(http: Http, options: Options) -> Deployment[Options]:
    """Any route may be missing. This never reads /kv_cache_events, as that would take the bridge's events."""
    info = await http.json("/server_info") or {}
    listing = await http.json("/v1/models") or {"data": []}
    version = await http.text("/version")
    algo = info.get("kv_cache_hash_algo")
    found = msgspec.convert({"tokens_per_block": info.get("tokens_per_block")}, Options)
    options = msgspec.structs.replace(
        options,
        # Some attention backends override the configured block size.
        tokens_per_block=found.tokens_per_block or options.tokens_per_block,
        hash_algo=options.hash_algo or (algo if algo in get_args(HashAlgo) else None),
        version=options.version or releases.number_in(version),
    )
    return Deployment(
        options,
        models=[str(card["id"]) for card in listing["data"]],
        sources=[releases.poll_source(http.url, version)],
        context_length=context_length_in(listing["data"]),
    )
