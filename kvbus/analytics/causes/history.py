"""Follows the stream, and remembers what last became of each block and how recently it was used."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

from kvbus.analytics.report import SCALES, Cause
from kvbus.base.terms import LIVE, MAY_BE_HIGH, MAY_BE_LOW
from kvbus.native import _native
from kvbus.stream.messages import Description, Heartbeat, Snapshot, Update

# A block takes 8 bytes in each table. Beyond these numbers, the longest unused are forgotten.
_MOST_FATES = 1 << 23
_MOST_RECENT = 1 << 21
_NUMBERS = 1 << 21  # of lives, and of removals, after which they are used again
_WITHOUT_STATE = 5, 5 + 8  # the marks of such entries on the stream
_MOST_KEPT = 4096  # workers that have left, and lives and removals with an unusual cause

K = TypeVar("K")
V = TypeVar("V")


class Fate(IntEnum):
    """What was last heard of a block."""

    OTHER_SCOPE = 0  # a prompt had its text, with another adapter or salt
    SENT = 1  # a worker computed it, and the stream has not shown it
    HELD = 2
    HELD_WITHOUT_STATE = 3
    REMOVED = 4


@dataclass(slots=True, eq=False)
class Life:
    """One worker, for as long as its entries are followed without a break."""

    number: int
    epoch: int
    description: Description
    removal: int  # numbers the entries that it has removed since its last heartbeat
    has_removed: bool = False
    unseen_removal: int | None = None  # numbers those that went with its last loss of events
    counters: Mapping[str, int] | None = None
    has_evicted: bool = False
    most_held_tokens: int = 0
    capacity_tokens: int = 0

    @property
    def is_never_too_high(self) -> bool:
        return self.description.state == LIVE and self.description.accuracy not in MAY_BE_HIGH


class BlockHistory:
    """A `Watcher` of a consumer's replicas. One thread gives it the stream, and one other may read it.

    Decode workers are left out, as they are handed their prompts' blocks.

    Args:
        describe: Gives a worker's description, for a worker that was followed before this was.
    """

    def __init__(self, describe: Callable[[str], Description | None] = lambda _: None) -> None:
        self.fates = _native.BlockFates(_MOST_FATES)
        self.recency = _native.Recency(_MOST_RECENT, SCALES)
        self.lives: dict[str, Life] = {}  # by worker
        self.capacities: dict[str, int] = {}  # in tokens, by model
        self.sized: dict[str, Description] = {}  # for each model, a worker that has given its block size
        self.has_missing_states = False  # whether any worker has held blocks at which it could not resume
        self._describe = describe
        self._model_numbers: dict[str, int] = {}  # as `recency` knows the models
        self._life_numbers = _counting()
        self._removal_numbers = _counting()
        self._living: dict[int, Life] = {}
        self._ended: dict[str, Life] = {}  # by worker, until it is known why
        self._unseen_ends: dict[int, None] = {}
        self._removal_causes: dict[int, Cause] = {}  # those that are not "evicted"

    def take(self, message: Update | Snapshot | Heartbeat) -> None:
        if not (life := self._life_of(message)):
            return
        if isinstance(message, Heartbeat):
            self._explain_removal(life, message.counters)
            self._measure_capacity(life, message)
        elif message.marks:
            described = life.description
            entries = message.hashes, message.marks, described.block_size
            self.fates.note_entries(*entries, life.number, life.removal)
            life.has_removed = life.has_removed or 0 in message.marks
            self.has_missing_states |= any(mark in message.marks for mark in _WITHOUT_STATE)
            self.recency.use_stored(self._model_numbers[described.model], *entries)

    def forget(self, worker: str) -> None:
        if life := self.lives.pop(worker, None):
            del self._living[life.number]
            self._set_capacity(life, 0)
            _keep(self._ended, worker, life)

    def why_removed(self, removal: int) -> Cause:
        """Ask as late as possible: a clear is told from an eviction only by the next heartbeat."""
        return self._removal_causes.get(removal, "evicted")

    def why_not_matched(self, fate: int, number: int, own: Life) -> Cause:
        """The cause for a block that the life with this number has stored, and that no worker matched."""
        if not (holder := self._living.get(number)):
            return "unknown" if number in self._unseen_ends else "lost"
        if holder.description.state == "down":
            return "lost"
        if not holder.is_never_too_high:
            return "unknown"
        if fate == Fate.HELD_WITHOUT_STATE:
            return "no_state" if holder.description.accuracy == "exact" else "unknown"
        return "evicted_waiting" if holder is own else "elsewhere"  # it was stored after the match

    def use(self, model: str, prompt: _native.PromptBlocks, most: int) -> Sequence[int]:
        """Return the prompt's cached tokens at each of `SCALES`, if the model's capacity is known.

        It counts as used from now on, because it will be cached before any prompt that queues behind it. That
        holds before the capacity is known too, or the curve would begin with an empty cache where the fleet has not.
        """
        if (number := self._model_numbers.get(model)) is None:
            return ()
        hits = self.recency.hits(number, prompt, most) if model in self.capacities else ()
        self.recency.use(number, prompt)
        return hits

    def _life_of(self, message: Update | Snapshot | Heartbeat) -> Life | None:
        name = message.worker
        life = self.lives.get(name)
        described = message.description or (life.description if life else self._describe(name))
        if not described or described.role == "decode":
            return None
        if not life:
            life = Life(next(self._life_numbers), message.epoch, described, self._new_removal())
            self._unseen_ends.pop(life.number, None)
            self.lives[name] = self._living[life.number] = life
        life.description = described
        self._model_numbers.setdefault(described.model, len(self._model_numbers))
        if described.block_size:
            self.sized[described.model] = described
        # The engine has lost nothing if only this consumer lost track of it, or if only its bridge has restarted.
        earlier = self._ended.pop(name, None) if described.state == LIVE else None
        if earlier and (earlier.epoch == life.epoch or described.accuracy in MAY_BE_LOW):
            _keep(self._unseen_ends, earlier.number, None)
        return life

    def _explain_removal(self, life: Life, counters: Mapping[str, int]) -> None:
        before, life.counters = life.counters, counters
        # An engine's restart shows first as a loss, and as a clear only with its first batch.
        if before and life.unseen_removal is not None and counters.get("clears", 0) > before.get("clears", 0):
            _keep(self._removal_causes, life.unseen_removal, "lost")
            life.unseen_removal = None
        if not life.has_removed:
            return
        if before is not None:
            risen = {name for name, count in counters.items() if count > before.get(name, 0)}
            if "clears" in risen or "resets" in risen:
                _keep(self._removal_causes, life.removal, "lost")
            elif "losses" in risen:
                _keep(self._removal_causes, life.removal, "unknown")
                life.unseen_removal = life.removal
            else:
                life.has_evicted = True
        life.removal = self._new_removal()
        life.has_removed = False

    def _new_removal(self) -> int:
        number = next(self._removal_numbers)
        self._removal_causes.pop(number, None)
        return number

    def _measure_capacity(self, life: Life, beat: Heartbeat) -> None:
        """An engine reports only its GPU's size, or none. What it holds shows slower tiers, and a full cache."""
        if life.is_never_too_high:
            life.most_held_tokens = max(life.most_held_tokens, beat.count * life.description.block_size)
        if (reported := beat.load and beat.load.capacity_tokens) or life.has_evicted:
            known = reported or life.capacity_tokens
            self._set_capacity(life, max(known, life.most_held_tokens))

    def _set_capacity(self, life: Life, tokens: int) -> None:
        if tokens == life.capacity_tokens:
            return
        model = life.description.model
        total = self.capacities.get(model, 0) + tokens - life.capacity_tokens
        life.capacity_tokens = tokens
        if total > 0:
            self.recency.set_capacity(self._model_numbers[model], total)
            self.capacities[model] = total
        else:
            self.capacities.pop(model, None)


def _counting() -> Iterator[int]:
    while True:
        yield from range(_NUMBERS)


def _keep(table: dict[K, V], key: K, value: V) -> None:
    table[key] = value
    if len(table) > _MOST_KEPT:
        del table[next(iter(table))]
