"""A paged prefix cache that evicts its least recently used blocks, leaves first."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Sequence


def _prefix_in(held: Container[int], keys: Sequence[int], start: int, stop: int) -> int:
    return bisect_left(keys, True, start, stop, key=lambda key: key not in held)


class Cache:
    """A block is only ever held, or in use, together with its ancestors, so both can be bisected."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to go first
        self._private = 0  # blocks in use that no prompt names: a partial block, or output
        self._last_private = 0

    @property
    def room(self) -> int:
        return self._capacity - len(self._users) - self._private

    def in_use(self, keys: Sequence[int], start: int, stop: int) -> int:
        """Where the run of blocks in use ends."""
        return _prefix_in(self._users, keys, start, stop)

    def held(self, keys: Sequence[int], start: int, stop: int) -> int:
        return _prefix_in(self._idle, keys, self.in_use(keys, start, stop), stop)

    def take(self, keys: Sequence[int], start: int, stop: int, private: int) -> tuple[int, list[int]] | None:
        """Use keys[start:stop] and some private blocks. Gives where the new keys start, and those evicted."""
        users, idle = self._users, self._idle
        shared = self.in_use(keys, start, stop)
        if stop - shared + private > self.room:
            return None
        held = _prefix_in(idle, keys, shared, stop)
        for key in keys[start:shared]:
            users[key] += 1
        for key in keys[shared:held]:
            del idle[key]
        users.update(dict.fromkeys(keys[shared:stop], 1))
        self._private += private
        return held, [idle.popitem(False)[0] for _ in range(len(idle) - self.room)]

    def release(self, keys: Sequence[int], private: int, whole: int) -> None:
        """Of the private blocks, the `whole` ones stay cached, and take up room that nobody reuses."""
        users, idle = self._users, self._idle
        self._private -= private
        for _ in range(whole):
            self._last_private -= 1
            idle[self._last_private] = None
        for key in reversed(keys):
            if (count := users.pop(key)) > 1:
                users[key] = count - 1
            else:
                idle[key] = None
