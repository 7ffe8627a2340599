"""What a running SGLang server says about itself."""

import json
import re
from typing import Any

import msgspec

from kvbus.plugin import Deployment, Http, KvbusError, ZmqSource, offset_port, reachable
from kvbus_sglang.options import Options

_EVENTS_OFF = (
    "the engine publishes no KV events; start it with --kv-events-config "
    '\'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\''
)
_NO_RADIX = "the engine has no prefix cache; start it without --disable-radix-cache"
_ONE_PORT = (
    "before 0.5.15, the replicas of --dp-size all publish as rank 0 on one port; "
    "upgrade, or run a server for each"
)

# The names of these architectures start like this. They are used where the server does not report its pools.
_WINDOWED = re.compile(
    "Llama4|GptOss|MiMoV2|Step3p|Gemma[234]|DiffusionGemma|DeepseekV4|Laguna|Mellum|Beam|Ergo|Inkling"
    "|Granite(Moe)?SWA|IQuestQ1|MuseGlimmer|UnlimitedOCR"
)
_RECURRENT = re.compile(
    "Qwen3Next|Qwen3_5|NemotronH|FalconH1|KimiLinear|JetNemotron|JetVLM|Lfm2|GraniteMoeHybrid"
    "|BailingMoeLinear|BailingMoeV2_5|Mamba"
)
_PAIRED = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP")


async def discover(http: Http, options: Options) -> Deployment[Options]:
    server = await http.json("/server_info") or await http.json("/get_server_info")
    if not isinstance(server, dict):
        raise KvbusError(
            "the URL has no /server_info; give the root of an SGLang server, like http://gpu-2:30000"
        )
    model = await http.json("/model_info") or await http.json("/get_model_info") or {}
    config = server.get("kv_events_config") or {}
    config = json.loads(config) if isinstance(config, str) else config
    found = settings_of(server | {"kv_events_config": config}, model)
    given = {key: value for key, value in msgspec.structs.asdict(options).items() if value is not None}
    options = msgspec.convert(found | given, Options)

    cards = (await http.json("/v1/models") or {}).get("data", ())
    names = (info.get(key) for key in ("served_model_name", "model_path") for info in (model, server))
    advertised = server.get("kv_events") or {}
    ranks = int(advertised.get("dp_size") or server.get("dp_size") or 1)
    sources, no_sources = _sources(http.url, config, advertised, ranks), _EVENTS_OFF
    if server.get("disable_radix_cache"):
        sources, no_sources = [], _NO_RADIX
    elif sources and ranks > 1 and options.older_than(15) and not server.get("enable_dp_attention"):
        sources, no_sources = [], _ONE_PORT
    return Deployment(
        options,
        models=[str(name) for name in names if name][:1],
        adapters=[str(card["id"]) for card in cards if card.get("parent")],
        sources=sources,
        no_sources=no_sources,
    )


def settings_of(server: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The options that follow from the answers of /server_info and /model_info."""
    architecture = "".join(model.get("architectures") or ())
    memory = (server.get("internal_states") or [{}])[0].get("memory_usage") or {}
    windowed = _WINDOWED.match(architecture) and not server.get("disable_hybrid_swa_memory")
    if "token_capacity_swa" in memory:
        windowed = memory["token_capacity_swa"] or memory.get("token_capacity_window")
    return {
        "version": server.get("version") and str(server["version"]),
        "format": (server.get("kv_events_config") or {}).get("format"),
        "sliding_window": bool(windowed or server.get("sliding_window_size")),
        "recurrent": bool(_RECURRENT.match(architecture) or server.get("max_mamba_cache_size")),
        "lora": bool(server.get("enable_lora") or server.get("lora_paths") or server.get("lora_adapters")),
        "hicache": bool(server.get("enable_hierarchical_cache")),
        "multimodal": bool(model.get("has_image_understanding") or model.get("has_audio_understanding")),
        "eagle": server.get("speculative_algorithm") in _PAIRED,
    }


def _sources(url: str, config: dict[str, Any], advertised: dict[str, Any], ranks: int) -> list[ZmqSource]:
    """Prefer `config`: `advertised` does not say whether the engine binds, nor always the replay port."""
    if not config and advertised:
        host, replay_port = advertised["endpoint_host"], advertised.get("replay_endpoint_port_base")
        config = {
            "publisher": "zmq",
            "endpoint": f"tcp://{host}:{advertised['endpoint_port_base']}",
            "replay_endpoint": replay_port and f"tcp://*:{replay_port}",
            "topic": advertised.get("topic"),
        }
    if config.get("publisher") != "zmq":
        return []
    events, replay = config.get("endpoint") or "tcp://*:5557", config.get("replay_endpoint")
    binds = config.get("bind")
    if binds is None:
        binds = any(sign in events for sign in ("*", "::", "0.0.0.0", "ipc://", "inproc://"))
    return [
        ZmqSource(
            events=_of_rank(reachable(events, url) if binds else events, rank),
            replay=replay and _of_rank(reachable(replay, url), rank),
            bind=not binds,
            topic=config.get("topic") or "",
            rank=rank,
            headers={"X-data-parallel-rank": str(rank)} if ranks > 1 else {},
        )
        for rank in range(ranks)
    ]


def _of_rank(endpoint: str, rank: int) -> str:
    return (
        offset_port(endpoint, rank) if endpoint.startswith("tcp://") or not rank else f"{endpoint}_dp{rank}"
    )
