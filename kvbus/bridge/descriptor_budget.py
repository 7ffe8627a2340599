"""Tells the operator when the bridge may not open as many files as its engines need."""

from collections.abc import Iterable

from kvbus.bridge.engines.instance import Instance
from kvbus.bridge.sources import transport_of
from kvbus.net import descriptors

_OWN = 32  # for the event loop, ZMQ's threads, the bus and checkpoints
_PER_CONSUMER = 2
_CONSUMERS_IN_ADVICE = 100


def shortfall(instances: Iterable[Instance]) -> str | None:
    """Return the problem, as "cause; remedy", if the limit is too low for the sources that are known so far."""
    needed, engines = _OWN, 0
    for instance in instances:
        sources = instance.config.sources or (instance.deployment.sources if instance.deployment else ())
        needed += bool(instance.config.url) + sum(transport_of(source).descriptors for source in sources)
        engines += 1
    if needed <= (limit := descriptors.limit()):
        return None
    return (
        f"the bridge needs {needed} file descriptors for its {engines} engines, and {_PER_CONSUMER} for each "
        f"consumer on ZMQ, but may open only {limit}; raise the hard limit (ulimit -n, or LimitNOFILE in systemd) "
        f"to at least {needed + _PER_CONSUMER * _CONSUMERS_IN_ADVICE}, or share the engines among more bridges"
    )
