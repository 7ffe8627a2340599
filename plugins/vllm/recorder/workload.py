"""Seeded chats, retries and probes."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from recorder.layouts import SCOPED, Layout

# Few distinct tokens make a recording compress well.
_TOKENS = range(100, 116)
VOCABULARY = 216
_UNSEEN_TOKEN = VOCABULARY - 1


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    adapter: str | None = None
    salt: str | None = None

    def plus(self, tokens: Sequence[int]) -> "Prompt":
        return replace(self, tokens=(*self.tokens, *tokens))


def next_token(tokens: Sequence[int]) -> int:
    """Stands in for greedy decoding, so a repeated prompt gets the same reply."""
    return _TOKENS[zlib.crc32(bytes(tokens[-8:])) % len(_TOKENS)]


class Workload:
    def __init__(self, layout: Layout, seed: int) -> None:
        self.rng, self._unit, self._scopes = random.Random(seed), layout.length_unit, layout.scopes
        self._system_prompts = [self._text(2, 7) for _ in range(4)]
        self._questions = [self._text(1, 4) for _ in range(6)]
        self._sent: list[Prompt] = []
        self.finished: list[Prompt] = []  # each with its reply

    def length(self, shortest: float, longest: float) -> int:
        return self.rng.randint(max(1, int(shortest * self._unit)), int(longest * self._unit))

    def request(self) -> Prompt:
        rng = self.rng
        roll, earlier = rng.random(), rng.choice(self.finished[-10:]) if self.finished else None
        if earlier and roll < 0.3 and len(earlier.tokens) < 18 * self._unit:  # the next turn of a chat
            prompt = earlier.plus(self._text(0.5, 3))
        elif earlier and roll < 0.5:  # a retry, whose reply is stored a second time
            prompt = rng.choice(self._sent[-12:])
        elif earlier and roll < 0.65:
            prompt = Prompt(rng.choice(self._sent[-8:]).tokens, *rng.choice(self._scopes))
        else:  # a new chat
            tokens = rng.choice(self._system_prompts) + rng.choice(self._questions) + self._text(0, 4)
            if rng.random() < 0.25:  # one that ends on a block boundary
                tokens += self._text(1, 1)[: -len(tokens) % self._unit]
            prompt = Prompt(tokens, *rng.choice(self._scopes))
        self._sent.append(prompt)
        return prompt

    def probe(self) -> Prompt:
        """A prompt to look up without serving it: an earlier one, a part of one, or a near miss."""
        rng = self.rng
        pool = self.finished if self.finished and rng.random() < 0.65 else self._sent
        prompt, roll = rng.choice(pool[-rng.choice((4, 15, 30, 60)) :]), rng.random()
        tokens, prefix = prompt.tokens, prompt.tokens[: rng.randint(1, len(prompt.tokens))]
        if roll < 0.2:
            tokens = prefix
        elif roll < 0.35:
            tokens = prefix + self._text(1, 2)
        elif roll < 0.4:  # known blocks at the wrong position
            tokens = tokens[self._unit :]
        if rng.random() < (0.35 if len(self._scopes) > 1 else 0.08):
            prompt = Prompt(tokens, *rng.choice(SCOPED))
        return replace(prompt, tokens=(*tokens, _UNSEEN_TOKEN))

    def _text(self, shortest: float, longest: float) -> tuple[int, ...]:
        return tuple(self.rng.choices(_TOKENS, k=self.length(shortest, longest)))
