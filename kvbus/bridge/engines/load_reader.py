"""Asks one engine for its load at intervals, and gives each worker its own part."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.base.terms import EngineLoad
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.upstream.engine_http import EngineHttp

log = logging.getLogger("kvbus")

_INTERVAL_IF_NONE = 30.0  # seconds, for an engine that does not report its load


async def follow_load(
    config: InstanceConfig, http: EngineHttp, workers: Callable[[], Sequence[BridgeWorker]], interval: float
) -> None:
    """Run until cancelled. An engine that cannot be reached is not logged here, as discovery does that."""
    last_failure = ""
    while True:
        pause = interval
        if workers():
            try:
                asked_at, loads = time.monotonic(), _checked(await config.engine.load(http))
            except KvbusError as error:
                log.debug("%s: cannot read its load: %s", config.name, error)
            except Exception as error:  # one engine's plugin must not stop the others
                pause = max(interval, _INTERVAL_IF_NONE)
                if last_failure != (last_failure := type_and_place(error)):
                    log.warning(
                        "%s: the %s plugin could not read the engine's load (%s), so routers see only their own "
                        "requests there; report this to the plugin's author",
                        *(config.name, config.engine.name, last_failure),
                    )
            else:
                pause = interval if loads else max(interval, _INTERVAL_IF_NONE)
                _share_out(loads, workers(), asked_at)
        await asyncio.sleep(pause)


def _checked(loads: Mapping[int, EngineLoad]) -> dict[int, EngineLoad]:
    """A consumer would drop the whole heartbeat for one figure that is out of range."""
    return msgspec.convert(msgspec.to_builtins(dict(loads)), dict[int, EngineLoad])


def _share_out(loads: Mapping[int, EngineLoad], workers: Sequence[BridgeWorker], at: float) -> None:
    if len(loads) == 1:  # so it is the whole engine's, and cannot be divided among several ranks
        (load,) = loads.values()
        if len(workers) > 1 and not load.asleep:
            loads = {}
        else:
            loads = dict.fromkeys((worker.identity.rank for worker in workers), load)
    for worker in workers:
        worker.set_load(loads.get(worker.identity.rank), at)
