"""The engine's block size and its cache groups, with the blocks that each group needs for a cache hit.

The V1 manager has one group for each attention window size. The V2 manager numbers its layer groups.

A group limits matches only if its events show all that it holds. A state-space group may keep snapshots that
it never announces, and a group that reuse does not need may never store. Such a group is left out of the
rule, so the other groups give an upper bound.
"""

from typing import Any

import msgspec

from kvbus.plugin import Doubt, Ledger, NativeHash, Need, Tier
from kvbus_trtllm.backoff import MAY_BACK_OFF
from kvbus_trtllm.events import Created, Event
from kvbus_trtllm.options import Options

# The engine does not announce every eviction, so the ledger may hold this many times its capacity.
LEAK_FACTOR = 4
_UNKNOWN_CAPACITY = 1 << 19
_STATE_SPACE = ("ssm", "mamba", "state", "recurrent")

_SIZE_UNSURE = "the block size is a guess, so a short block may count as whole; set `tokens_per_block`"
_RESIZED = "the block size turned out to be different, so the blocks stored earlier were forgotten"
_LEFT_OUT = (
    "a layer group, such as a state-space one, does not announce all that it holds, "
    "so only the other groups limit a match"
)
_MAY_HIDE_SNAPSHOTS = (
    "the engine does not announce every state-space snapshot inside a block; "
    "set `short_snapshots = false` if it takes them only on whole blocks"
)
_MAY_BE_UNSEEN = (
    "the engine's list of layer groups was missed, and a state-space group may never show itself; "
    "set `state_space_layers = false` if there is none"
)
_MAY_BE_OPTIONAL = Doubt(
    "low",
    "reuse may not need every layer group, and no event says so; "
    "list those that it does not need in `optional_groups`, or set that to []",
)


class _Group(msgspec.Struct):
    window: int | None
    is_v2: bool
    is_state: bool
    capacity: int = 0
    has_stored: bool = False  # it has announced a whole block
    hides_blocks: bool = False  # its events have shown that they do not tell where it can resume


class _State(msgspec.Struct):
    """What a checkpoint keeps. The field names are part of the stored format."""

    groups: dict[int, _Group] = {}
    block_size: int = 0
    is_proven: bool = False  # a block of that size has had a child, so it was a whole block
    longest: int = 0  # the tokens in the longest prefix that has been stored
    has_recurrent_window: bool = False  # V1's, which is not among `groups`
    missed_created: bool = False  # so there may be V2 groups that have sent nothing since


class Groups:
    """Learns the groups and the block size from the events, and declares them to the ledger."""

    def __init__(self, options: Options, ledger: Ledger) -> None:
        self._ledger, self._options = ledger, options
        self._state = _State(block_size=options.tokens_per_block or 0)
        self._has_stored = False
        self._declare()

    @property
    def block_size(self) -> int:
        return self._state.block_size

    def key(self, event: Event) -> int:
        """Return the number of the event's group, and declare the group if it is new."""
        is_v2 = event.layer_group_id is not None
        key = event.layer_group_id if event.layer_group_id is not None else event.window_size or 0
        if key not in self._state.groups:
            is_state = any(word in str(event.layer_group_kind).lower() for word in _STATE_SPACE)
            is_state |= (event.window_size or 0) < 0
            if is_v2 and not self._ledger.complete and type(event.data) is not Created:
                self._state.missed_created = True
            self._add(key, _Group(event.window_size, is_v2, is_state))
        return key

    def stream_key(self) -> int:
        """The ZMQ stream has one group, and does not give its window."""
        if not self._state.groups:
            self._add(0, _Group(None, True, False))
        return 0

    def created(self, key: int, levels: list[int]) -> None:
        self._state.groups[key].capacity = sum(levels)
        self._declare()

    def note_recurrent_window(self) -> None:
        if not self._state.has_recurrent_window:
            self._state.has_recurrent_window = True
            self._declare()

    def note_store(self, key: int, parent: NativeHash | None, *, whole: int, has_short: bool) -> None:
        """Learn from a polled store of `whole` whole blocks, and perhaps a short one, before they are held."""
        group = self._state.groups[key]
        # A snapshot on a short block serves only the prompts that share that block's tokens. It can also
        # pass to a longer block, or be taken on a block that exists already, with no event.
        hides_blocks = has_short if group.is_state else self._skips_blocks(key, parent)
        if (whole and not group.has_stored) or (hides_blocks and not group.hides_blocks):
            group.has_stored |= whole > 0
            group.hides_blocks |= hides_blocks
            self._declare()

    def note_block_length(self, tokens: int, *, is_whole: bool) -> None:
        """Learn the block size. The events override the options, which may date from before a restart."""
        state = self._state
        if tokens == state.block_size and state.is_proven:
            return
        if tokens > state.block_size or (is_whole and tokens != state.block_size):
            if state.is_proven:
                raise ValueError("a block is not of the engine's block size")
            if self._has_stored:
                # If the size grew, all earlier blocks were short ones, and nothing is missed.
                is_complete = self._ledger.complete and tokens > state.block_size
                self._ledger.clear()
                if not is_complete:
                    self._ledger.lost(_RESIZED)
            state.block_size = tokens
        elif not is_whole:
            self._has_stored = True
            return
        state.is_proven, self._has_stored = is_whole, True
        self._declare()

    def note_prefix_length(self, tokens: int) -> None:
        """Record that a prefix of this many tokens has been stored."""
        state = self._state
        if tokens > state.longest:
            passed = any(state.longest <= (group.window or 0) < tokens for group in state.groups.values())
            state.longest = tokens
            if passed:
                self._declare()

    def configure(self, options: Options) -> None:
        self._options = options
        if options.tokens_per_block and not self._has_stored:
            self._state.block_size = options.tokens_per_block
        self._declare()

    def save(self) -> Any:
        return msgspec.msgpack.encode(self._state)

    def restore(self, saved: Any) -> None:
        self._state, self._has_stored = msgspec.msgpack.decode(saved, type=_State), True
        self._declare()

    def _add(self, key: int, group: _Group) -> None:
        self._ledger.group(key, self.block_size or 1, Need.unknown())  # refuses a bad key, or too many
        self._state.groups[key] = group
        self._declare()

    def _declare(self) -> None:
        state, ledger = self._state, self._ledger
        capacity = sum(group.capacity for group in state.groups.values())
        ledger.limit(LEAK_FACTOR * (capacity if capacity > 0 else _UNKNOWN_CAPACITY))
        is_size_known = state.is_proven or state.block_size in (0, self._options.tokens_per_block)
        ledger.caveat("high", _SIZE_UNSURE, applies=not is_size_known)
        optional = {key for key in self._options.optional_groups or () if key in state.groups}
        needed = {key: group for key, group in state.groups.items() if key not in optional}
        any_stored = any(group.has_stored for group in state.groups.values())
        left_out = {
            key
            for key, group in needed.items()
            if group.hides_blocks or (group.is_v2 and any_stored and not group.has_stored)
        }
        ledger.caveat("high", _LEFT_OUT, applies=bool(left_out) or state.has_recurrent_window)
        ledger.caveat(
            "high", _MAY_BE_UNSEEN, applies=state.missed_created and self._options.state_space_layers
        )
        # The announced snapshots are real, so a rule that counts only those can only be too low.
        counts_snapshots = any(group.is_state and key not in left_out for key, group in needed.items())
        ledger.caveat("low", _MAY_HIDE_SNAPSHOTS, applies=counts_snapshots and self._options.short_snapshots)
        is_v2 = any(group.is_v2 for group in state.groups.values())
        ledger.doubt(MAY_BACK_OFF, applies=is_v2 and self._options.reuse_match_backoff is None)
        has_several = is_v2 and len(needed.keys() - left_out) > 1
        ledger.doubt(_MAY_BE_OPTIONAL, applies=has_several and self._options.optional_groups is None)
        # A chunk of one block starts again at every block boundary, so this rule needs nothing.
        nothing = Need.since_chunk(state.block_size)
        for key, group in state.groups.items() if state.block_size else ():
            ledger.group(key, state.block_size, nothing if key in optional | left_out else self._need(group))

    def _skips_blocks(self, key: int, parent: NativeHash | None) -> bool:
        """Whether a group that looks like full attention stores below a block that it lacks, as a snapshot is."""
        groups, ledger = self._state.groups, self._ledger
        if parent is None or len(groups) == 1 or not (groups[key].is_v2 and ledger.complete):
            return False
        is_full = self._need(groups[key]) == Need.every_block()
        return is_full and not any(ledger.copies(parent, key, tier) for tier in Tier)

    def _need(self, group: _Group) -> Need:
        if group.is_state:
            return Need.last(1)
        state, window = self._state, group.window
        # The engine reports full attention as a window of max_seq_len. Until a prefix outgrows the largest
        # window the two rules agree, and only the full-attention rule brings a prefix back after a loss.
        largest = max(other.window or 0 for other in state.groups.values())
        if not window or state.longest <= window == largest:
            return Need.every_block()
        sinks = -(-self._options.sink_tokens // state.block_size)
        return Need.last(-((group.is_v2 - window) // state.block_size), sinks)
