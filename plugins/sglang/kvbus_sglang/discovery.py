"""What a running SGLang server says about itself."""

import json
import logging
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvbus.plugin import (
    Deployment,
    Http,
    KvbusError,
    TapListing,
    ZmqSource,
    context_length_in,
    models_owner,
    offset_port,
    reachable,
    taps_in,
)
from kvbus_sglang import server_info
from kvbus_sglang.options import Options
from kvbus_sglang.releases import release_of

log = logging.getLogger("kvbus")

_RANK_HEADER = "X-data-parallel-rank"
_REPORTS_ADAPTER_IDS = (1, 0, 1)  # the first release that does
_EVENTS_OFF = (
    "the engine publishes no KV events; install kvbus-sglang in its environment and restart it, or before 1.0.1 "
    "start it with --kv-events-config "
    '\'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\''
)
_NO_RADIX = "the engine has no prefix cache; start it without --disable-radix-cache"
_ONE_PORT = (
    "before 0.5.15, the replicas of --dp-size all publish as rank 0 on one port; "
    "upgrade, or run a server for each"
)


async def recognizes(http: Http) -> bool:
    if owner := await models_owner(http):
        return owner == "sglang"
    server = await http.json("/server_info") or await http.json("/get_server_info") or {}
    return "internal_states" in server or "kv_events_config" in server


async def discover(http: Http, options: Options) -> Deployment[Options]:
    server = await http.json("/server_info") or await http.json("/get_server_info")
    if not isinstance(server, dict):
        raise KvbusError(
            "the URL has no /server_info; give the root of an SGLang server, like http://gpu-2:30000"
        )
    model = await http.json("/model_info") or await http.json("/get_model_info") or {}
    config = server.get("kv_events_config") or {}
    config = json.loads(config) if isinstance(config, str) else config
    layout = server_info.layout_of(server)
    given = {key: value for key, value in msgspec.structs.asdict(options).items() if value is not None}
    found = server_info.options_of(server | {"kv_events_config": config}, model)
    found["layout_unknown"] = any(has is None and key not in given for key, has in layout.items())
    options = msgspec.convert(found | given, Options)
    is_before_ids = (release_of(options.version) or _REPORTS_ADAPTER_IDS) < _REPORTS_ADAPTER_IDS
    options = msgspec.structs.replace(options, hides_adapter_loads=bool(options.lora and is_before_ids))

    cards = (await http.json("/v1/models") or {}).get("data", ())
    names = (info.get(key) for key in ("served_model_name", "model_path") for info in (model, server))
    advertised = server.get("kv_events") or {}
    ranks = int(advertised.get("dp_size") or server.get("dp_size") or 1)
    nodes = server_info.publishing_nodes(server, ranks)
    urls = _rank_urls(http.url, ranks, nodes, options.node_hosts)
    sources, no_sources = _sources(urls, config, advertised), _EVENTS_OFF
    role = server_info.role_of(server)
    taps = taps_in(server_info.tap_listing(server), http.url, _RANK_HEADER)
    # A decode worker has no prefix cache by default, and routers must still hear of it.
    if server.get("disable_radix_cache") and role != "decode":
        sources, no_sources, taps = [], _NO_RADIX, TapListing()
    elif sources and ranks > 1 and options.older_than(15) and not server.get("enable_dp_attention"):
        sources, no_sources = [], _ONE_PORT
    is_dialled = any(not each.bind or each.replay for each in sources)
    if nodes > 1 and is_dialled and not (options.node_hosts or taps.sources):
        _warn_of_other_nodes(urlsplit(http.url).hostname, ranks, nodes)
    return Deployment(
        options,
        models=[str(name) for name in names if name][:1],
        adapters=[str(card["id"]) for card in cards if card.get("parent")],
        sources=sources,
        no_sources=no_sources,
        role=role,
        taps=taps.sources,
        tap_options=msgspec.structs.replace(options, tap=True),
        tap_problem=taps.problem,
        context_length=context_length_in(cards),
    )


def _rank_urls(url: str, ranks: int, nodes: int, node_hosts: tuple[str, ...] | None) -> list[str]:
    """For each rank, a URL with the host on which it binds. SGLang gives each node an equal run of ranks."""
    if not node_hosts:
        return [url] * ranks
    if len(node_hosts) < nodes:
        raise KvbusError(
            f"`node_hosts` has {len(node_hosts)} of the {nodes} nodes on which this server's ranks publish; "
            "list each node's host, in the order of --node-rank"
        )
    hosts = (node_hosts[rank * nodes // ranks] for rank in range(ranks))
    return [f"http://[{host.strip('[]')}]" if ":" in host else f"http://{host}" for host in hosts]


@lru_cache(1024)  # discovery is repeated every few seconds, and one warning for each server is enough
def _warn_of_other_nodes(host: str | None, ranks: int, nodes: int) -> None:
    log.warning(
        "SGLang at %s has %d ranks on %d nodes and gives only the first node's address, so the sockets of the "
        "others cannot be reached; set `node_hosts` in [worker.options] to each node's host, in the order of "
        "--node-rank",
        host,
        ranks,
        nodes,
    )


def _sources(urls: list[str], config: dict[str, Any], advertised: dict[str, Any]) -> list[ZmqSource]:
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
            headers={_RANK_HEADER: str(rank)} if len(urls) > 1 else {},
        )
        for rank, url in enumerate(urls)
    ]


def _of_rank(endpoint: str, rank: int) -> str:
    return (
        offset_port(endpoint, rank) if endpoint.startswith("tcp://") or not rank else f"{endpoint}_dp{rank}"
    )
