"""Seeded chat traffic, in words or in token ids. It needs only the standard library, as the recorders use it too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

MODEL = "tiny"  # the name under which every engine serves its model
# Each word is one token. Few distinct tokens make a recording compress well.
WORDS = ("river", "stone", "lamp", "garden", "window", "paper", "engine", "winter", "bridge", "coffee")
TOKEN_IDS = range(100, 116)

Tokens = tuple[Any, ...]  # words or token ids


class Scope(NamedTuple):
    """What keeps equal prompts apart in an engine's cache."""

    adapter: str | None = None
    salt: str | None = None


PLAIN = Scope()
SALTED = (PLAIN, PLAIN, Scope(salt="tenant-a"), Scope(salt="tenant-b"))


@dataclass(frozen=True)
class Prompt:
    """A chat so far. Each of its `turns` is a role and what it said."""

    turns: tuple[tuple[str, Tokens], ...] = ()
    scope: Scope = PLAIN

    @property
    def tokens(self) -> Tokens:
        return tuple(token for _, said in self.turns for token in said)

    def plus(self, role: str, said: Sequence[Any]) -> "Prompt":
        return replace(self, turns=(*self.turns, (role, tuple(said))))

    def as_chat(self) -> dict[str, Any]:
        messages = [{"role": role, "content": " ".join(said)} for role, said in self.turns]
        return self._scope_fields() | {"messages": messages}

    def as_text(self) -> dict[str, Any]:
        return self._scope_fields() | {"prompt": " ".join(self.tokens)}

    def as_ids(self) -> dict[str, Any]:
        return self._scope_fields() | {"prompt": list(self.tokens)}

    def _scope_fields(self) -> dict[str, Any]:
        adapter, salt = self.scope
        return {"model": f"{MODEL}:{adapter}" if adapter else MODEL} | ({"cache_salt": salt} if salt else {})


def words(random: Random, count: int) -> Tokens:
    return tuple(random.choices(WORDS, k=count))


class Traffic:
    """Chats that share system prompts, continue, repeat and move between scopes.

    Args:
        unit: Prompts are from 3 to about 24 times this many tokens long.
    """

    def __init__(
        self, seed: int, vocabulary: Sequence[Any], *, unit: int, scopes: Sequence[Scope] = (PLAIN,)
    ) -> None:
        self.random = Random(seed)
        self._vocabulary = vocabulary
        self._unit = unit
        self._scopes = scopes
        self._system_prompts = [self.text(2, 7) for _ in range(4)]
        self._questions = [self.text(1, 4) for _ in range(6)]
        self._sent: list[Prompt] = []
        self._finished: list[Prompt] = []  # each with its reply

    def length(self, shortest: float, longest: float) -> int:
        """The bounds are in units."""
        return self.random.randint(max(1, int(shortest * self._unit)), int(longest * self._unit))

    def text(self, shortest: float, longest: float) -> Tokens:
        return tuple(self.random.choices(self._vocabulary, k=self.length(shortest, longest)))

    def next_prompt(self, variations: float = 0) -> Prompt:
        """`variations` is the chance that it is a `variation`, which branches off in the middle of a turn."""
        random = self.random
        if variations and self._finished and random.random() < variations:
            return self.variation()
        roll = random.random()
        earlier = random.choice(self._finished[-10:]) if self._finished else None
        if earlier and roll < 0.3 and len(earlier.tokens) < 18 * self._unit:  # the next turn of a chat
            prompt = earlier.plus("user", self.text(0.5, 3))
        elif earlier and roll < 0.5:  # a retry, whose reply is stored a second time
            prompt = random.choice(self._sent[-12:])
        elif earlier and roll < 0.65:
            prompt = replace(random.choice(self._sent[-8:]), scope=random.choice(self._scopes))
        else:
            prompt = self._new_chat()
        self._sent.append(prompt)
        return prompt

    def finish(self, prompt: Prompt, reply: Sequence[Any]) -> None:
        """Let later prompts build on this one."""
        self._finished.append(prompt.plus("assistant", reply))

    def variation(self, other_scopes: Sequence[Scope] = ()) -> Prompt:
        """An earlier prompt, a part of one, or a near miss. Some move to one of `other_scopes`, or of our own."""
        random = self.random
        pool = self._finished if self._finished and random.random() < 0.65 else self._sent
        earlier = random.choice(pool[-random.choice((4, 15, 30, 60)) :])
        tokens = earlier.tokens
        roll = random.random()
        prefix = tokens[: random.randint(1, len(tokens))]
        if roll < 0.2:
            tokens = prefix
        elif roll < 0.35:
            tokens = prefix + self.text(1, 2)
        elif roll < 0.4:  # known blocks at the wrong position
            tokens = tokens[self._unit :] or tokens
        moves = random.random() < (0.35 if len(self._scopes) > 1 else 0.08)
        scope = random.choice(other_scopes or self._scopes) if moves else earlier.scope
        return Prompt(scope=scope).plus("user", tokens)

    def _new_chat(self) -> Prompt:
        system = self.random.choice(self._system_prompts)
        question = self.random.choice(self._questions) + self.text(0, 4)
        if self.random.random() < 0.25:  # one that ends on a block boundary
            question += self.text(1, 1)[: -len(system + question) % self._unit]
        return Prompt(scope=self.random.choice(self._scopes)).plus("system", system).plus("user", question)
