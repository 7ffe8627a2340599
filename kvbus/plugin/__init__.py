"""The interface for engine plugins. See docs/plugins.md."""

from kvbus._native import Tokens
from kvbus.addresses import offset_port, reachable
from kvbus.errors import KvbusError
from kvbus.hashing import Media
from kvbus.plugin.dialect import Body, Dialect
from kvbus.plugin.engine import (
    Batch,
    Deployment,
    Engine,
    Http,
    PollSource,
    Prompt,
    RecordingHeader,
    Source,
    Translator,
    ZmqSource,
)
from kvbus.plugin.ledger import Block, Errs, Ledger, NativeHash, Need, Scope, Tier
from kvbus.plugin.registry import hookimpl

__all__ = [
    "Batch",
    "Block",
    "Body",
    "Deployment",
    "Dialect",
    "Engine",
    "Errs",
    "Http",
    "KvbusError",
    "Ledger",
    "Media",
    "NativeHash",
    "Need",
    "PollSource",
    "Prompt",
    "RecordingHeader",
    "Scope",
    "Source",
    "Tier",
    "Tokens",
    "Translator",
    "ZmqSource",
    "hookimpl",
    "offset_port",
    "reachable",
]
