"""The simulated engine's cache and vLLM's events, a request at a time, for tests that keep their own clock."""

from kvbus.sim.cache import PrefixCache
from support.vllm import CLEARED, removed, stored

_MOST_DUPLICATES = 4
BLOCK = 4


def prompts(count, depth, rng):
    """Prompts that share prefixes, each with one token after its last block."""
    made = [[]]
    while len(made) <= count:
        stem = rng.choice(made)[: BLOCK * rng.randrange(depth)]
        made.append(stem + [rng.randrange(50_000) for _ in range(BLOCK * depth - len(stem))])
    return [[*prompt, 0] for prompt in made[1:]]


class CacheEngine:
    """As vLLM does, it computes a request's last block even if it has it, and then holds that block twice."""

    def __init__(self, capacity):
        self._capacity = capacity
        self.clear()

    def cached(self, prompt):
        chain = _chain(prompt)
        return BLOCK * self._cache.held(chain, len(chain))

    def serve(self, prompt, blocks):
        """The events of a request for the prompt's first `blocks` blocks."""
        chain = _chain(prompt)[:blocks]
        hit, evicted = self._cache.take(chain, 0, blocks, private=0)
        self._cache.release(chain, blocks, private=0, whole=0)
        # A second copy goes with the first, or earlier to make room for another.
        evicted += [block for block in self._duplicates if block in evicted]
        self._duplicates = [block for block in self._duplicates if block not in evicted]
        if hit == blocks:
            hit -= 1
            self._duplicates.append(chain[-1])
        if len(self._duplicates) > _MOST_DUPLICATES:
            evicted.append(self._duplicates.pop(0))
        parent = chain[hit - 1] if hit else None
        return [
            *map(removed, evicted),
            stored(chain[hit:], prompt[hit * BLOCK : blocks * BLOCK], parent, BLOCK),
        ]

    def clear(self):
        self._cache = PrefixCache(self._capacity)
        self._duplicates = []
        return [CLEARED]


def _chain(prompt):
    return tuple(hash(tuple(prompt[:end])) for end in range(BLOCK, len(prompt), BLOCK))
