"""Keeps the tokens of long prompts for their conversations' next turns, and learns how far to trust them. No I/O."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbus.plugin import Media

SHORTEST_KEPT = 8192  # tokens; a shorter prompt is tokenized whole about as quickly as two excerpts are
DEFAULT_BYTES = 128 << 20

_BYTES_OF_A_TOKEN = 4
_BYTES_OF_AN_ITEM = 200  # of media, without its id
_MOST_UNCHECKED = 16  # joins in a row that no response has confirmed
_MOST_RELEARNED = (
    3  # whole prompts in a row of the wrong length, after which tokenizing again would teach nothing
)
_LONGEST_PAUSE = 32  # turns


@dataclass(kw_only=True, eq=False)
class Trust:
    """What responses have shown about one request's tokens, and about its conversation's before them."""

    length: int
    is_joined: bool = False
    unchecked: int = 0  # joins since the last whole prompt or confirming response
    wrong_prompts: int = 0  # whole prompts in a row whose length the engine gave otherwise
    last_pause: int = 0
    whole_turns_due: int = 0  # the next so many turns are tokenized whole

    @property
    def allows_join(self) -> bool:
        return not self.whole_turns_due and self.unchecked < _MOST_UNCHECKED

    def for_next_turn(self, length: int, *, is_joined: bool) -> "Trust":
        """The trust that the conversation's next request starts with."""
        return Trust(
            length=length,
            is_joined=is_joined,
            unchecked=self.unchecked + 1 if is_joined else 0,
            wrong_prompts=self.wrong_prompts,
            last_pause=self.last_pause,
            whole_turns_due=max(self.whole_turns_due - 1, 0),
        )

    def learn_from(self, prompt_tokens: int, *, hit_agrees: bool | None) -> None:
        """`hit_agrees` is None if the response does not confirm or contradict the predicted hit."""
        if prompt_tokens == self.length:
            self.wrong_prompts = 0
            # The length alone proves little: a date in the template changes the prompt's start and not that.
            if hit_agrees:
                self.unchecked = 0
                self.last_pause = 0 if self.is_joined else self.last_pause
            elif hit_agrees is False and self.is_joined:
                self.whole_turns_due = 1
        elif not self.is_joined:
            self.wrong_prompts += 1
            if self.wrong_prompts <= _MOST_RELEARNED:
                self.whole_turns_due = max(self.whole_turns_due, 1)
        elif (
            not self.wrong_prompts
        ):  # the join itself was wrong, as the template changed a turn that it left out
            self.last_pause = self.whole_turns_due = min(2 * self.last_pause or 1, _LONGEST_PAUSE)


class KeptPrompt(NamedTuple):
    ids: Sequence[int]
    media: Sequence[Media]
    rest_of_text: str  # as in `Turns`
    body_bytes: int
    trust: Trust

    @property
    def size(self) -> int:
        """In bytes. A client may choose its media's ids."""
        return _BYTES_OF_A_TOKEN * len(self.ids) + sum(
            _BYTES_OF_AN_ITEM + len(name) for name, _ in self.media
        )


class Found(NamedTuple):
    turns: int  # how many of the request's turns it has
    prompt: KeptPrompt


class LongPrompts:
    """At most `most_bytes` of tokens. The least recently used go first, after those that have had their next turn."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._prompts: OrderedDict[tuple[Hashable, int], KeptPrompt] = OrderedDict()

    def find(self, setting: Hashable, turns: Sequence[int]) -> Found | None:
        """The prompt with the most of these turns. `setting` is all else on which the tokens depend."""
        for count in range(len(turns), 0, -1):
            if prompt := self._prompts.get(key := (setting, turns[count - 1])):
                # It stays while there is room, as a client may go on from it again with another turn.
                self._prompts.move_to_end(key, last=False)
                return Found(count, prompt)
        return None

    def keep(self, setting: Hashable, last_turn: int, prompt: KeptPrompt) -> None:
        if replaced := self._prompts.pop((setting, last_turn), None):
            self._room += replaced.size
        self._prompts[setting, last_turn] = prompt
        self._room -= prompt.size
        while self._room < 0:
            self._room += self._prompts.popitem(last=False)[1].size
