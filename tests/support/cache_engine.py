"""A small paged prefix cache that speaks as vLLM does: one hash chain, duplicate copies, oldest evicted first."""

from collections import Counter, deque

from support.vllm import CLEARED, removed, stored

BLOCK = 4


def prompts(count, depth, rng):
    """Prompts that share prefixes, each with one token after its last block."""
    made = [[]]
    while len(made) <= count:
        stem = rng.choice(made)[: BLOCK * rng.randrange(depth)]
        made.append(stem + [rng.randrange(50_000) for _ in range(BLOCK * depth - len(stem))])
    return [[*prompt, 0] for prompt in made[1:]]


class CacheEngine:
    def __init__(self, capacity):
        self._capacity, self._copies, self._queue = capacity, Counter(), deque()

    def cached(self, prompt):
        chain = _chain(prompt)
        return BLOCK * next((n for n, block in enumerate(chain) if not self._copies[block]), len(chain))

    def serve(self, prompt, blocks):
        """The events of a request for the prompt's first `blocks` blocks. Its last is always computed."""
        chain = _chain(prompt)[:blocks]
        hit = min(self.cached(prompt) // BLOCK, blocks - 1)
        for block in chain[:hit]:
            self._queue.remove(block)
        evicted = [self._queue.popleft() for _ in range(len(self._queue) + blocks - self._capacity)]
        self._copies.subtract(evicted)
        self._copies.update(chain[hit:])
        self._queue.extend(reversed(chain))
        store = stored(
            chain[hit:], prompt[hit * BLOCK : blocks * BLOCK], chain[hit - 1] if hit else None, BLOCK
        )
        return [*map(removed, evicted), store]

    def clear(self):
        self._copies.clear()
        self._queue.clear()
        return [CLEARED]


def _chain(prompt):
    return [hash(tuple(prompt[:end])) for end in range(BLOCK, len(prompt), BLOCK)]
