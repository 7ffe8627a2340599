"""The interface for engine plugins. See docs/guides/plugin.md."""

from kvbus.base.errors import KvbusError, RefusedError
from kvbus.base.hashing import Media
from kvbus.base.plugins import hookimpl
from kvbus.base.terms import EngineLoad, Role, Tier
from kvbus.base.text import read_text
from kvbus.net.addresses import offset_port, reachable
from kvbus.plugin.chat_forms import as_chat, custom_tool_as_function
from kvbus.plugin.dialect import Body, Dialect, api_of, release_for
from kvbus.plugin.doubts import AgreedHit, CheckedReleases, Doubt, Errs
from kvbus.plugin.engine import (
    Batch,
    Deployment,
    Engine,
    Http,
    PollSource,
    PollWait,
    Prompt,
    RecordingHeader,
    Source,
    TapSource,
    Translator,
    ZmqSource,
)
from kvbus.plugin.gauges import read_gauges
from kvbus.plugin.hand_off import HandOff, PrefillWorker
from kvbus.plugin.imitation import BlocksEvicted, BlocksStored, CacheEvent, Imitation, RankState, ServerState
from kvbus.plugin.ledger import Block, HitRules, Ledger, NativeHash, Need, Orphan, Scope, Tokens
from kvbus.plugin.measuring import LiveWorker, Measurement
from kvbus.plugin.model_cards import context_length_in, models_owner
from kvbus.plugin.packed_hashes import unpack_hashes
from kvbus.plugin.priority import PriorityForm
from kvbus.plugin.taps import TapListing, find_taps, taps_in

__all__ = [
    "AgreedHit",
    "Batch",
    "Block",
    "BlocksEvicted",
    "BlocksStored",
    "Body",
    "CacheEvent",
    "CheckedReleases",
    "Deployment",
    "Dialect",
    "Doubt",
    "Engine",
    "EngineLoad",
    "Errs",
    "HandOff",
    "HitRules",
    "Http",
    "Imitation",
    "KvbusError",
    "Ledger",
    "LiveWorker",
    "Measurement",
    "Media",
    "NativeHash",
    "Need",
    "Orphan",
    "PollSource",
    "PollWait",
    "PrefillWorker",
    "PriorityForm",
    "Prompt",
    "RankState",
    "RecordingHeader",
    "RefusedError",
    "Role",
    "Scope",
    "ServerState",
    "Source",
    "TapListing",
    "TapSource",
    "Tier",
    "Tokens",
    "Translator",
    "ZmqSource",
    "api_of",
    "as_chat",
    "context_length_in",
    "custom_tool_as_function",
    "find_taps",
    "hookimpl",
    "models_owner",
    "offset_port",
    "reachable",
    "read_gauges",
    "read_text",
    "release_for",
    "taps_in",
    "unpack_hashes",
]
