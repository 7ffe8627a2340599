"""Finds the event ports of data-parallel ranks that span several Pods.

Each rank adds its number to the port that its flags give. If all Pods have the same flags, that is its number in the
whole engine. But some charts subtract a Pod's first rank from the port, so that every Pod uses the same ports.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.sources import transport_of
from kvbus.net.addresses import offset_port
from kvbus.net.zmq_peers import publisher_listens_at
from kvbus.plugin import Source, ZmqSource


def at_global_ranks(config: InstanceConfig, reported: Sequence[Source]) -> list[Source]:
    """The configured sources, at the ports that same flags would give. Empty if those are the configured ports."""
    if config.rank_in_pod is None or not reported or len(reported) != len(config.sources):
        return []
    earlier_ranks = reported[0].rank - config.rank_in_pod
    if earlier_ranks <= 0 or not all(isinstance(each, ZmqSource) for each in config.sources):
        return []
    moved = (
        transport_of(each).with_addresses(lambda at: offset_port(at, earlier_ranks))
        for each in config.sources
    )
    return [
        replace(each, rank=other.rank, headers=other.headers)
        for each, other in zip(moved, reported, strict=True)
    ]


async def moved_sources(
    config: InstanceConfig, reported: Sequence[Source], connected: Sequence[Source]
) -> list[Source]:
    """As `at_global_ranks`, but empty unless the engine publishes there, and not at the configured ports."""
    moved = at_global_ranks(config, reported)
    if not moved or moved[0] in connected:
        return moved
    if connected or await publisher_listens_at(config.sources[0].events):
        return []
    return moved if await publisher_listens_at(moved[0].events) else []
