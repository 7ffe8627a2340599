"""Engine discovery: asks one running engine about itself, and joins the answer with its config.

Finding which engines there are is fleet discovery, in `kvbus.bridge.fleet`.
"""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_key
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.engines.pod_ranks import at_global_ranks, moved_sources
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.sources import transport_of
from kvbus.bridge.sources.tap_connection import why_unreadable
from kvbus.http.client.pool import HttpClient, Tls
from kvbus.net.access import tls_context
from kvbus.net.addresses import without_login
from kvbus.plugin import Deployment, PollSource, Source, TapSource
from kvbus.upstream.client import ApiKey, EngineClient
from kvbus.upstream.engine_http import EngineHttp

log = logging.getLogger("kvbus")


def http_of(config: InstanceConfig, http: HttpClient) -> EngineHttp:
    read_again = partial(read_key, "api_key_file", config.api_key_file) if config.api_key_file else None
    tls = Tls(tls_context(config.ca_file), config.dns_name)
    return EngineHttp(EngineClient(http, ApiKey(config.api_key, read_again), tls), config.url or "")


async def discover(
    config: InstanceConfig, http: EngineHttp, connected: Sequence[Source] = ()
) -> Deployment[Any]:
    """Have the plugin query the engine. Without a URL, the result is empty. A failure is a KvbusError.

    `connected` are the sources that the bridge reads already, and that need not be tried again. If the engine
    has taps that can be read, and the config names no source, the taps become its sources.
    """
    if not config.url:
        return Deployment(config.options, ())
    try:
        found = await config.engine.discover(http, config.options)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        # Usually another kind of server is at the URL, but it may also be a bug in the plugin.
        url = without_login(http.url)
        raise KvbusError(
            f"{url} does not answer as {config.engine.name} does ({type_and_place(error)}); "
            "check `engine` and `url`"
        ) from None
    if not isinstance(found, Deployment):
        raise KvbusError(
            f"the {config.engine.name} plugin's `discover` returned no Deployment; report this to its author"
        )
    log.debug(
        "%s: the engine reports the models %s, %d adapters and the event sources %s",
        config.name,
        list(found.models),
        len(found.adapters),
        [without_login(source.events) for source in found.sources],
    )
    # A table for many Pods may give `events` for the sake of those that have no tap.
    if not config.sources or config.rank_in_pod is not None:
        found = await _prefer_taps(found, config.secret, connected)
    if are_taps(found.sources):
        return found
    if moved := await moved_sources(config, found.sources, connected):
        return replace(found, sources=moved)
    sources = [each if each in connected else await transport_of(each).checked() for each in found.sources]
    return replace(found, sources=sources)


async def _prefer_taps(found: Deployment[Any], secret: bytes, connected: Sequence[Source]) -> Deployment[Any]:
    taps = [replace(tap, secret=secret) for tap in found.taps]
    untried = [tap for tap in taps if tap not in connected]
    if not taps:  # a busy engine may fail to list them once, so those that are in use stay while they answer
        taps = untried = [source for source in connected if isinstance(source, TapSource)]
    problem = next(filter(None, await asyncio.gather(*map(why_unreadable, untried))), "")
    if taps and not problem:
        return replace(found, sources=taps, options=found.tap_options or found.options, tap_problem="")
    problem = problem if found.taps else found.tap_problem
    return replace(found, tap_problem=problem, no_sources=problem or found.no_sources)


def are_taps(sources: Sequence[Source]) -> bool:
    return any(isinstance(source, TapSource) for source in sources)


def sources_of(config: InstanceConfig, found: Deployment[Any]) -> Sequence[Source]:
    """Configured sources override discovered ones, but take their headers for reaching each rank."""
    if are_taps(found.sources):
        return found.sources
    if len(config.sources) != len(found.sources):
        return config.sources or found.sources
    if at_global_ranks(config, found.sources) == list(found.sources):
        return found.sources
    pairs = zip(config.sources, found.sources, strict=True)
    return [_with_discovered(source, other) for source, other in pairs]


def _with_discovered(configured: Source, found: Source) -> Source:
    if isinstance(configured, PollSource) and isinstance(found, PollSource):
        return replace(found, events=configured.events, rank=configured.rank)  # it keeps how the engine waits
    return replace(configured, headers=found.headers)


def profile_of(config: InstanceConfig, found: Deployment[Any]) -> Profile:
    model = config.model or next(iter(found.models), None)
    if not model:
        raise KvbusError("the engine names no model; set `model`")
    return Profile(
        instance=config.name,
        engine=config.engine,
        options=config.engine.reload(found.options),
        model=model,
        aliases=tuple(found.models),
        adapters=tuple(found.adapters),
        url=config.advertised_url,
        role=config.role or found.role or "aggregated",
        context_length=found.context_length,
        instance_id=config.instance_id,
        max_blocks=config.max_blocks,
        drained=config.drained,
    )


def identity_of(instance: str, source: Source, ranks: int) -> RankIdentity:
    """A worker has its engine's name, with the rank added if the engine has several."""
    return RankIdentity(
        instance if ranks == 1 else f"{instance}/{source.rank}", source.rank, dict(source.headers)
    )
