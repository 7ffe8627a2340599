"""Works out from the engines' answers alone which tokens a fleet computed again, as the truth for the audit."""

import json
import signal
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from harness.client import Body, Reply
from harness.processes import Process, Processes
from harness.traffic import Prompt, words


def chats(seed: int, *, count: int, turns: int, turn_words: int) -> Iterator[Body]:
    """Interleaved chats that share a system prompt. Their answers are not sent back, so prompts share only prompts."""
    random = Random(seed)
    prompts = [Prompt().plus("system", words(random, turn_words))] * count
    order = list(range(count)) * turns
    random.shuffle(order)
    for number in order:
        prompt = prompts[number].plus("user", words(random, turn_words))
        yield prompt.as_chat() | {"max_tokens": 1}
        prompts[number] = prompt.plus("assistant", words(random, 8))


class TrueWaste:
    """A token is wasted if an earlier prompt had its block, and the engine says that it was not cached."""

    def __init__(self, block_size: int, tokenize: Callable[[Body], Sequence[int]]) -> None:
        self.computed_tokens = 0
        self.wasted_tokens = 0
        self._block_size = block_size
        self._tokenize = tokenize
        self._seen: set[tuple[int, ...]] = set()

    def add(self, body: Body, reply: Reply) -> None:
        tokens = tuple(self._tokenize(body))
        assert len(tokens) == reply.prompt_tokens
        prefixes = [tokens[:end] for end in range(self._block_size, len(tokens) + 1, self._block_size)]
        seen_tokens = self._block_size * sum(prefix in self._seen for prefix in prefixes)
        self.wasted_tokens += seen_tokens - reply.cached_tokens
        self.computed_tokens += self._block_size * len(prefixes) - reply.cached_tokens
        self._seen.update(prefixes)


def start_audit(processes: Processes, bus: str, *flags: object) -> Process:
    audit = processes.start("report", "--bus", bus, "--json", *flags)
    audit.wait_until(lambda: "auditing" in audit.log)
    return audit


def end_audit(audit: Process) -> Any:
    """Stop it as Ctrl-C does, and return its findings."""
    audit.send_signal(signal.SIGINT)
    assert audit.wait() == 0, audit.log
    return json.JSONDecoder().raw_decode(audit.log[audit.log.index("{") :])[0]
