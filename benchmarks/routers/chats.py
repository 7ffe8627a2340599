"""The seeded chats. Their replies are scripted, so that every router is sent the very same prompts."""

from dataclasses import dataclass
from random import Random
from typing import Any

from harness.client import STREAMED
from harness.traffic import PLAIN, Prompt, Scope, words

ADAPTERS = ("adapter-a", "adapter-b")
AT_ONCE = 4
_OPEN_CHATS, _SYSTEM_PROMPTS = 24, 4


@dataclass(frozen=True)
class Workload:
    weights: str
    scopes: tuple[Scope, ...] = (PLAIN,)


WORKLOADS = {
    "plain": Workload("llama"),
    "salts": Workload("llama", tuple(Scope(salt=f"tenant-{n}") for n in range(3))),
    "adapters": Workload("llama", tuple(Scope(adapter) for adapter in (None, *ADAPTERS))),
    "hybrid": Workload("gemma4"),
}


@dataclass(frozen=True)
class Turn:
    chat: str
    prompt: Prompt

    def body(self) -> dict[str, Any]:
        body = self.prompt.as_chat() | STREAMED | {"max_tokens": 4, "ignore_eos": True}
        return body | {"model": self.prompt.scope.adapter or body["model"]}  # as vLLM itself names an adapter


def turns(workload: Workload, seed: int, count: int) -> list[Turn]:
    """Interleave a fixed number of open chats. When one ends, a new one takes its place."""
    random = Random(seed)
    systems = [words(random, 100) for _ in range(_SYSTEM_PROMPTS)]

    def chat(number: int) -> list[Turn]:
        # The scope does not draw from `random`, so that a seed gives every workload the same text.
        scope = workload.scopes[number % len(workload.scopes)]
        prompt = Prompt(scope=scope).plus("system", random.choice(systems))
        left = []
        for _ in range(random.randint(4, 8)):
            prompt = prompt.plus("user", words(random, random.randint(30, 80)))
            left.append(Turn(f"chat-{number}", prompt))
            prompt = prompt.plus("assistant", words(random, random.randint(10, 30)))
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
