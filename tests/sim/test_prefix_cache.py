from random import Random

import pytest

from kvbus.sim.cache import PrefixCache


class NaiveCache:
    """One block at a time."""

    def __init__(self, capacity):
        self.capacity, self.users, self.idle, self.private = capacity, {}, [], 0

    def take(self, keys, private):
        if len(self.users.keys() | set(keys)) + self.private + private > self.capacity:
            return None
        old = sum(key in self.users or key in self.idle for key in keys)
        self.idle = [key for key in self.idle if key not in keys]
        self.users |= {key: self.users.get(key, 0) + 1 for key in keys}
        self.private += private
        excess = max(len(self.users) + self.private + len(self.idle) - self.capacity, 0)
        evicted, self.idle = self.idle[:excess], self.idle[excess:]
        return old, [key for key in evicted if key is not None]

    def release(self, keys, private, whole):
        self.private -= private
        self.idle += [None] * whole
        for key in reversed(keys):
            self.users[key] -= 1
            if not self.users[key]:
                del self.users[key]
                self.idle.append(key)


@pytest.mark.parametrize("seed", range(5))
def test_the_cache_agrees_with_a_naive_one(seed):
    random, cache, naive, active, names = Random(seed), PrefixCache(40), NaiveCache(40), [], {}
    evictions = refusals = 0
    for _ in range(2000):
        if active and random.random() < 0.45:
            keys, private = active.pop(random.randrange(len(active)))
            whole = random.randint(0, private)
            cache.release(keys, len(keys), private, whole)
            naive.release(keys, private, whole)
            continue
        path = tuple(random.random() < 0.15 for _ in range(random.randrange(14)))
        keys = tuple(names.setdefault(path[: n + 1], len(names)) for n in range(len(path)))
        private = random.randrange(3)
        held = cache.held(keys, len(keys))
        taken = cache.take(keys, 0, len(keys), private)
        assert taken == naive.take(keys, private)
        if taken:
            assert held == taken[0]
            active.append((keys, private))
            evictions += len(taken[1])
        refusals += not taken
    assert evictions > 100
    assert refusals > 10
