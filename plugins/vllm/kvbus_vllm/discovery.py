"""What a running vLLM server says about itself."""

import dataclasses
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec import json
from msgspec.structs import replace

from kvbus.plugin import (
    Deployment,
    Http,
    KvbusError,
    Role,
    ZmqSource,
    context_length_in,
    find_taps,
    models_owner,
    offset_port,
    reachable,
)
from kvbus_vllm.dialect import RANK_HEADER
from kvbus_vllm.options import Options
from kvbus_vllm.server_facts import NIXL_CONNECTORS, with_metrics

_HTTP_PORT = 8000
_EVENTS = "tcp://*:5557"
# The replay port in vLLM's examples, and one that leaves room for more ranks, each of which adds 1 to both ports.
_REPLAY, _REPLAY_OF_RANKS = "tcp://*:5558", "tcp://*:5657"
_FIRST_EPHEMERAL_PORT = 32768
_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


async def recognizes(http: Http) -> bool:
    if owner := await models_owner(http):
        return owner == "vllm"
    # Of the engines that have /version, only vLLM lacks /server_info, outside its development mode.
    return await http.text("/version") is not None and await http.text("/server_info") is None


async def discover(http: Http, options: Options) -> Deployment[Options]:
    listing = await http.json("/v1/models")
    if listing is None:
        raise KvbusError("the URL has no /v1/models; give the root of a vLLM server, like http://gpu-1:8000")
    adapters = [card for card in listing["data"] if card.get("parent")]
    paths = {str(card["id"]): str(card["root"]) for card in adapters if card.get("root")}
    version = options.version or (await http.json("/version") or {}).get("version")
    options = replace(options, version=version and str(version), adapter_paths=options.adapter_paths | paths)

    published = await http.json("/kv_event_sources")
    metrics = await _metrics(http, are_needed=published is None)
    options = with_metrics(options, metrics)
    taps = await find_taps(http, RANK_HEADER)
    nixl = _nixl_config(
        taps.ranks[0].get("transfer") if taps.ranks else await _transfer_config(http, metrics)
    )
    lease = (nixl.get("kv_connector_extra_config") or {}).get("kv_lease_duration")
    options = replace(options, kv_lease_duration=options.kv_lease_duration or lease)
    configs = _assumed(metrics) if published is None else {int(r): c for r, c in published.items()}

    on = {rank: c for rank, c in sorted(configs.items()) if c.get("enable_kv_cache_events", True)}
    sources = [
        _source(http.url, rank, config, {RANK_HEADER: str(local)} if len(on) > 1 else {})
        for local, (rank, config) in enumerate(on.items())
        if config.get("publisher", "zmq") == "zmq"
    ]
    # Of several servers on one host, only one can have vLLM's default ports.
    may_share_host = urlsplit(http.url).port != _HTTP_PORT
    if published is None:
        sources = [dataclasses.replace(source, assumed=True, doubtful=may_share_host) for source in sources]
    if not all(rank.get("own_events") for rank in taps.ranks):  # so nothing is at the assumed endpoints
        sources = []
    # A store such as LMCache announces its blocks only in vLLM's own events, so those then show more than the tap.
    has_better_events = sources and any(rank.get("unfollowed_stores") for rank in taps.ranks)
    return Deployment(
        replace(options, tap=False),
        models=[str(card["id"]) for card in listing["data"] if not card.get("parent")],
        adapters=[str(card["id"]) for card in adapters],
        sources=sources,
        no_sources=_events_off(published is None, len(configs), may_share_host),
        role=_ROLES.get(nixl.get("kv_role", "")),
        taps=() if has_better_events else taps.sources,
        tap_options=replace(options, tap=True),
        tap_problem=taps.problem,
        context_length=context_length_in(listing["data"]),
    )


async def _metrics(http: Http, *, are_needed: bool) -> str:
    """Unless they are needed to find the ranks, metrics that cannot be read only leave doubts standing."""
    try:
        return await http.text("/metrics") or ""
    except KvbusError:
        if are_needed:
            raise
        return ""


async def _transfer_config(http: Http, metrics: str) -> Any:
    """The --kv-transfer-config of a server that has NIXL and no tap. It shows it only with VLLM_SERVER_DEV_MODE=1."""
    info: dict[str, Any] = {}
    # The route is slow, so only a server with NIXL's metrics is asked. Its first answer may take too long.
    with suppress(KvbusError):
        if "vllm:nixl_" in metrics:
            info = await http.json("/server_info?config_format=json") or {}
    config = info.get("vllm_config")
    return config.get("kv_transfer_config") if isinstance(config, dict) else None


def _nixl_config(transfer: dict[str, Any] | None) -> dict[str, Any]:
    """The part of a --kv-transfer-config that is NIXL's, if any."""
    transfer = transfer or {}
    # MultiConnector lists its connectors, each with a config of the same form.
    inner = (transfer.get("kv_connector_extra_config") or {}).get("connectors") or ()
    nixl = next((each for each in (transfer, *inner) if each.get("kv_connector") in NIXL_CONNECTORS), None)
    return {"kv_role": transfer.get("kv_role"), **nixl} if nixl else {}


def _assumed(metrics: str) -> dict[int, dict[str, Any]]:
    """Before 0.31 nothing gives the endpoints, so take vLLM's default for each rank in the metrics."""
    ranks = sorted(
        {int(rank) for rank in re.findall(r'^vllm:\w+\{[^}]*\bengine="(\d+)"', metrics, re.MULTILINE)}
    )
    if ranks in ([], [0]):
        return {0: {"endpoint": _EVENTS, "replay_endpoint": _REPLAY}}
    return {
        rank: {"endpoint": offset_port(_EVENTS, rank), "replay_endpoint": offset_port(_REPLAY_OF_RANKS, rank)}
        for rank in ranks
    }


def _events_off(assumed: bool, ranks: int, may_share_host: bool) -> str:
    """The flag's ports are those where discovery will look."""
    replay = _REPLAY if assumed and ranks == 1 else _REPLAY_OF_RANKS
    config = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": _EVENTS,
        "replay_endpoint": replay,
    }
    message = (
        "the engine publishes no KV events; install kvbus-vllm in its environment, "
        f"or start it with --kv-events-config '{json.encode(config).decode()}'"
    )
    if not may_share_host:
        return message
    then = ", and give them as `events` and `replay`" if assumed else ""
    return f"{message} (if another server on its host has those ports, choose others{then})"


def _source(url: str, rank: int, config: dict[str, Any], headers: dict[str, str]) -> ZmqSource:
    """The endpoints that the engine reports already have the rank added."""
    events, replay = config["endpoint"], config.get("replay_endpoint")
    engine_binds = "*" in events or "::" in events or events.startswith(("ipc://", "inproc://"))
    # Given tcp://*:0 it binds a free port, and reports that under its own IP address as if it connected. Where
    # the address does not give that away, the bridge finds the publisher when it tries the port.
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
