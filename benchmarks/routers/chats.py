"""The seeded chats. Their replies are scripted, so that every router is sent the very same prompts."""

from dataclasses import dataclass
from random import Random
from typing import Any

from live.servers import MODEL

ADAPTERS = ("adapter-a", "adapter-b")
AT_ONCE = 4
_OPEN_CHATS, _SYSTEM_PROMPTS = 24, 4
# Each is one token.
_WORDS = ("river", "stone", "lamp", "garden", "window", "paper", "engine", "winter", "bridge", "coffee")


@dataclass(frozen=True)
class Scope:
    """What keeps equal prompts apart in an engine's cache."""

    model: str = MODEL
    salt: str | None = None


@dataclass(frozen=True)
class Workload:
    weights: str
    scopes: tuple[Scope, ...] = (Scope(),)


WORKLOADS = {
    "plain": Workload("llama"),
    "salts": Workload("llama", tuple(Scope(salt=f"tenant-{n}") for n in range(3))),
    "adapters": Workload("llama", tuple(Scope(model) for model in (MODEL, *ADAPTERS))),
    "hybrid": Workload("gemma4"),
}


@dataclass(frozen=True)
class Turn:
    chat: str
    scope: Scope
    messages: tuple[dict[str, str], ...]

    def body(self) -> dict[str, Any]:
        body = {"model": self.scope.model, "messages": self.messages, "max_tokens": 4, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | ({"cache_salt": self.scope.salt} if self.scope.salt else {})


def message(role: str, random: Random, words: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(random.choices(_WORDS, k=words))}


def turns(workload: Workload, seed: int, count: int) -> list[Turn]:
    """Interleave a fixed number of open chats. When one ends, a new one takes its place."""
    random = Random(seed)
    systems = [message("system", random, 100) for _ in range(_SYSTEM_PROMPTS)]

    def chat(number: int) -> list[Turn]:
        # The scope does not draw from `random`, so that a seed gives every workload the same text.
        scope = workload.scopes[number % len(workload.scopes)]
        messages, left = [random.choice(systems)], []
        for _ in range(random.randint(4, 8)):
            messages.append(message("user", random, random.randint(30, 80)))
            left.append(Turn(f"chat-{number}", scope, tuple(messages)))
            messages.append(message("assistant", random, random.randint(10, 30)))
        return left

    chats = [chat(number) for number in range(_OPEN_CHATS)]
    order: list[Turn] = []
    while len(order) < count:
        # A user reads a reply before writing again, so a chat sits out the next few requests.
        resting = {turn.chat for turn in order[-2 * AT_ONCE :]}
        ready = [left for left in chats if left and left[0].chat not in resting]
        order.append((left := random.choice(ready)).pop(0))
        if not left:
            chats.append(chat(len(chats)))
    return order
