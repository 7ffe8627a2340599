"""Ask which LLM workers hold a prompt's KV cache.

The public interface is this module, `kvbus.plugin`, `kvbus.selection`, `kvbus.testing`, and `Scaler` and
`Observation` in `kvbus.replay`. Every other module may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvbus.base.errors import KvbusError
    from kvbus.base.hashing import Media, block_hashes
    from kvbus.base.terms import EngineLoad, TierMatch
    from kvbus.consumer.answers import BatchMatch, Explanation, WorkerStatus
    from kvbus.consumer.index import Index, connect
    from kvbus.net.access import Access
    from kvbus.router.library import Lease, Refused, Router

__all__ = [
    "Access",
    "BatchMatch",
    "EngineLoad",
    "Explanation",
    "Index",
    "KvbusError",
    "Lease",
    "Media",
    "Refused",
    "Router",
    "TierMatch",
    "WorkerStatus",
    "block_hashes",
    "connect",
]

# The modules that define those names, from the quickest module to import to the slowest.
_DEFINING_MODULES = (
    "base.errors",
    "base.terms",
    "base.hashing",
    "net.access",
    "consumer.answers",
    "consumer.index",
    "router.library",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a name on first use, so that `kvbus --help` does not have to load sockets and codecs."""
        for module in _DEFINING_MODULES:
            if name in __all__ and (found := getattr(import_module(f"kvbus.{module}"), name, None)):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'kvbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
