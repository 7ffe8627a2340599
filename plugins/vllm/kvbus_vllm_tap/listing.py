"""The route on vLLM's HTTP server that says where each rank's tap listens. It asks the engine cores."""

import asyncio
import socket
from typing import Any

from kvbus_vllm_tap.common.protocol import LISTING_PATH
from kvbus_vllm_tap.common.server import describe_off, listing

CORE_METHOD = "kvbus_describe_tap"
# A core answers between its steps, which can be long. In seconds:
_FIRST_WAIT = 3.0  # after which the route lists no rank, and is asked again
_LATER_WAIT = 0.25  # after which it gives the previous answer


def has_own_events(config: Any) -> bool:
    """Whether the operator has given --kv-events-config."""
    return bool(getattr(getattr(config, "kv_events_config", None), "enable_kv_cache_events", False))


def describe_rank(core: Any) -> dict[str, Any]:
    """This runs in an engine core."""
    config = core.vllm_config
    tap = getattr(core.scheduler, "kvbus_tap", None)
    unknown = f"it does not know the scheduler {type(core.scheduler).__name__}"
    entry = tap.describe() if tap else describe_off(config.parallel_config.data_parallel_index, unknown)
    if entry.get("encrypted"):
        from vllm.utils.network_utils import get_ip

        entry |= {"machine": socket.gethostname(), "host": get_ip()}
    extra = getattr(config.kv_transfer_config, "kv_connector_extra_config", None) or {}
    tiers_announce = any(tier.get("enable_kv_events") for tier in extra.get("secondary_tiers") or ())
    return entry | {
        "own_events": has_own_events(config),
        "unfollowed_stores": tiers_announce or bool(tap and not tap.follows_connectors),
        "transfer": _transfer_settings(config),
    }


def _transfer_settings(config: Any) -> dict[str, Any] | None:
    """The parts of --kv-transfer-config that give a prefill or decode worker its role and its lease."""
    transfer = config.kv_transfer_config
    return transfer and {
        "kv_connector": transfer.kv_connector,
        "kv_role": transfer.kv_role,
        "kv_connector_extra_config": _without_secrets(
            transfer.kv_connector_extra_config or {}, transfer.kv_role
        ),
    }


def _without_secrets(extra: dict[str, Any], role: str | None) -> dict[str, Any]:
    """The rest of a connector's settings may hold the credentials of a store."""
    kept = {"kv_lease_duration": extra.get("kv_lease_duration")}
    inner = [
        {
            "kv_connector": each.get("kv_connector"),
            "kv_role": each.get("kv_role") or role,
            "kv_connector_extra_config": _without_secrets(each.get("kv_connector_extra_config") or {}, role),
        }
        for each in extra.get("connectors") or ()
    ]
    return kept | {"connectors": inner} if inner else kept


def add_route(module: Any) -> None:
    """Add the route to one of vLLM's routers, before the server is built from them."""
    from fastapi import HTTPException, Request

    ranks = _Ranks()

    async def list_taps(request: Request) -> dict[str, Any]:
        client = getattr(request.app.state.engine_client, "engine_core", None)
        if client is None:  # a server that only renders prompts
            raise HTTPException(404)
        return listing(await ranks.describe(client) or ())

    module.router.add_api_route(LISTING_PATH, list_taps, methods=["GET"], include_in_schema=False)


class _Ranks:
    """Asks the cores one question at a time, however often the route is called."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] | None = None
        self._asking: asyncio.Future[None] | None = None

    async def describe(self, client: Any) -> list[dict[str, Any]] | None:
        if not self._asking or self._asking.done():
            self._asking = asyncio.ensure_future(self._ask(client))
        await asyncio.wait([self._asking], timeout=_LATER_WAIT if self._entries else _FIRST_WAIT)
        return self._entries

    async def _ask(self, client: Any) -> None:
        cores = list(getattr(client, "core_engines", ())) or [None]
        self._entries = list(await asyncio.gather(*(_ask_core(client, core) for core in cores)))


async def _ask_core(client: Any, core: bytes | None) -> dict[str, Any]:
    try:
        entry: dict[str, Any] = await client._call_utility_async(CORE_METHOD, engine=core)
    except Exception:
        rank = int.from_bytes(core or b"", "little")
        return describe_off(rank, "an engine core has stopped, or lacks the plugin") | {"own_events": True}
    # The bridge knows best how to reach this machine, as it has just done so.
    if entry.pop("machine", None) == socket.gethostname():
        del entry["host"]
    return entry
