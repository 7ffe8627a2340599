"""Engines that publish no events, which a router in the bridge's process can use all the same."""

import logging
from collections.abc import Sequence

from kvbus.net.zmq_peers import publisher_listens_at
from kvbus.plugin import Source, ZmqSource

log = logging.getLogger("kvbus")


class FirstStepAdvice:
    """Says once, for each kind of engine, what its events would add."""

    def __init__(self) -> None:
        self._advised: set[str] = set()

    def give(self, name: str, engine: str, no_sources: str) -> None:
        log.info("%s: routing to this %s engine by load and by remembered conversations", name, engine)
        if engine not in self._advised:
            self._advised.add(engine)
            log.info(
                "with kvbus's plugin in %s, the router would also know shared prefixes, evictions and what other "
                "clients have cached. For now, %s",
                engine,
                no_sources,
            )


async def are_only_guesses(sources: Sequence[Source]) -> bool:
    """Whether these are default endpoints, of a release that cannot report its own, and nothing publishes there."""
    if not (sources and all(isinstance(each, ZmqSource) and each.assumed for each in sources)):
        return False
    return not await publisher_listens_at(sources[0].events)
