"""Seeded traffic, and the settings of each run."""

import dataclasses
import hashlib
import itertools
import random

VOCAB = 32000
NEVER_CACHED = VOCAB  # the workload draws its tokens below this one
ADAPTERS = ("sql-lora", "chat-lora")
SALTS = ("tenant-a", "tenant-b")


@dataclasses.dataclass(frozen=True)
class Case:
    """The cache settings and the amount of traffic for one run."""

    page_size: int = 16
    window: int = 64  # 0 for none
    states: int = 0  # slots in the pool of recurrent state
    hicache: str | None = None  # its write policy
    pool: int = 4096  # tokens in the full-attention pool
    swa_pool: int = 1280  # tokens in the window pool
    chunk: int = 128  # tokens in one chunk of a prefill
    turn: int = 80  # the longest user turn; other lengths scale with it
    requests: int = 160
    flushes: int = 0
    eagle: bool = False
    scoped: bool = False
    event_format: str = "default"
    tree_core: str = "rust"  # of UnifiedRadixCache
    seed: int = 1

    def seeded(self, seed):
        return dataclasses.replace(self, seed=seed)


def lora_id(adapter):
    """SGLang gives every loaded adapter an id of 32 hex digits; ours is repeatable."""
    return adapter and hashlib.sha256(adapter.encode()).hexdigest()[:32]


class Workload:
    """Conversations that share system prompts, continue, branch and repeat."""

    def __init__(self, case):
        self.rng = random.Random(case.seed)
        self.turn = case.turn
        self.scopes = [(None, None)]
        if case.scoped:
            self.scopes = list(itertools.product((None, *ADAPTERS), (None, *SALTS)))
        self.systems = [self.text(self.turn, 3 * self.turn) for _ in range(4)]
        self.boilerplate = self.text(self.turn, self.turn)  # recurs after any prefix
        self.history = []  # (prompt + output, scope) of every request so far

    def text(self, shortest, longest):
        length = self.rng.randint(shortest, longest)
        return [self.rng.randrange(VOCAB) for _ in range(length)]

    def earlier(self, recent):
        return self.rng.choice(self.history[-recent:])

    def next_request(self):
        rng, roll = self.rng, self.rng.random()
        prompt, scope = rng.choice(self.systems), rng.choice(self.scopes)
        if self.history and roll < 0.7:
            tokens, old_scope = self.earlier(14)
            if roll < 0.2:  # the same tokens again, in whichever scope was drawn
                return tokens, self.text(1, self.turn // 2), scope
            if roll < 0.35:  # an edit part-way through
                prompt, scope = tokens[: rng.randint(1, len(tokens))], old_scope
            elif len(tokens) < 6 * self.turn:  # the next turn
                prompt, scope = tokens, old_scope
        elif roll > 0.92:
            prompt = self.boilerplate
        if rng.random() < 0.15:
            prompt = prompt + self.boilerplate
        return prompt + self.text(2, self.turn), self.text(1, self.turn), scope

    def next_served(self):
        """The prompt, output, adapter and salt of a request that later ones may build on."""
        prompt, output, scope = self.next_request()
        self.history.append((prompt + output, scope))
        return prompt, output, *scope

    def next_probe(self):
        rng, roll = self.rng, self.rng.random()
        tokens, scope = self.earlier(rng.choice((3, 12, 60)))
        if rng.random() < 0.35:
            scope = rng.choice(self.scopes)
        if roll < 0.05:  # unseen
            tokens = self.text(1, 2 * self.turn)
        elif roll < 0.1:  # known tokens at the wrong position
            tokens = tokens[rng.choice((1, 16, 32, 64)) :]
        elif roll < 0.45:  # stops early
            tokens = tokens[: rng.randint(1, len(tokens))]
        elif roll < 0.6:  # one token differs
            at = rng.randrange(len(tokens))
            tokens = [*tokens[:at], (tokens[at] + 1) % VOCAB, *tokens[at + 1 :]]
        return [*tokens, NEVER_CACHED], scope
