"""What a running vLLM server says about itself."""

import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvbus.plugin import Deployment, Http, KvbusError, ZmqSource, offset_port, reachable
from kvbus_vllm.options import Options

_EVENTS_OFF = (
    "the engine publishes no KV events; start it with --kv-events-config "
    '\'{"enable_kv_cache_events":true,"publisher":"zmq",'
    '"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\''
)
_DEFAULT_EVENTS, _USUAL_REPLAY = "tcp://*:5557", "tcp://*:5558"
_FIRST_EPHEMERAL_PORT = 32768


async def discover(http: Http, options: Options) -> Deployment[Options]:
    listing = await http.json("/v1/models")
    if listing is None:
        raise KvbusError("the URL has no /v1/models; give the root of a vLLM server, like http://gpu-1:8000")
    version = options.version or (await http.json("/version") or {}).get("version")
    options = msgspec.structs.replace(options, version=version and str(version))

    published = await http.json("/kv_event_sources")
    needs_metrics = published is None or (options.eagle is None and options.older_than(33))
    metrics = await http.text("/metrics") if needs_metrics else None
    if metrics and "vllm:num_requests_running" in metrics and "vllm:spec_decode_" not in metrics:
        options = msgspec.structs.replace(options, eagle=bool(options.eagle))  # nothing drafts tokens
    configs = _assumed(metrics or "") if published is None else {int(r): c for r, c in published.items()}

    on = {rank: c for rank, c in sorted(configs.items()) if c.get("enable_kv_cache_events", True)}
    sources = [
        _source(http.url, rank, config, {"X-data-parallel-rank": str(local)} if len(on) > 1 else {})
        for local, (rank, config) in enumerate(on.items())
        if config.get("publisher", "zmq") == "zmq"
    ]
    return Deployment(
        options,
        models=[str(card["id"]) for card in listing["data"] if not card.get("parent")],
        adapters=[str(card["id"]) for card in listing["data"] if card.get("parent")],
        sources=sources,
        no_sources=_EVENTS_OFF,
    )


def _assumed(metrics: str) -> dict[int, dict[str, Any]]:
    """Before 0.31 nothing gives the endpoints, so take vLLM's default for each rank in the metrics."""
    ranks = sorted(
        {int(rank) for rank in re.findall(r'^vllm:\w+\{[^}]*\bengine="(\d+)"', metrics, re.MULTILINE)}
    )
    if ranks in ([], [0]):
        return {0: {"endpoint": _DEFAULT_EVENTS, "replay_endpoint": _USUAL_REPLAY}}
    return {rank: {"endpoint": offset_port(_DEFAULT_EVENTS, rank)} for rank in ranks}


def _source(url: str, rank: int, config: dict[str, Any], headers: dict[str, str]) -> ZmqSource:
    """The endpoints that the engine reports already have the rank added."""
    events, replay = config["endpoint"], config.get("replay_endpoint")
    engine_binds = "*" in events or "::" in events or events.startswith(("ipc://", "inproc://"))
    # Given tcp://*:0 it binds a free port, and reports that under its own IP address as if it connected.
    picked_port = not engine_binds and _is_picked(events)
    return ZmqSource(
        events=reachable(events, url) if engine_binds else events,
        replay=replay and reachable(replay, url),
        bind=not engine_binds and not picked_port,
        topic=config.get("topic") or "",
        rank=rank,
        headers=headers,
    )


def _is_picked(endpoint: str) -> bool:
    parts = urlsplit(endpoint)
    host = parts.hostname or ""
    is_node_address = bool(re.fullmatch(r"[\d.]+", host)) and not host.startswith(("127.", "0."))
    return is_node_address and (parts.port or 0) >= _FIRST_EPHEMERAL_PORT
