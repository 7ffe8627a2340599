"""Ask which LLM workers hold a prompt's KV cache.

This module and `kvbus.plugin` are the public interface. Every other module may change.
"""

from kvbus.access import Access
from kvbus.consumer.answers import BatchMatch, Explanation, TierMatch, WorkerStatus
from kvbus.consumer.index import Index, connect
from kvbus.errors import KvbusError
from kvbus.hashing import Media, block_hashes

__all__ = [
    "Access",
    "BatchMatch",
    "Explanation",
    "Index",
    "KvbusError",
    "Media",
    "TierMatch",
    "WorkerStatus",
    "block_hashes",
    "connect",
]
