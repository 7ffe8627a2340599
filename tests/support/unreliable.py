"""The simulation's stand-ins for a network link, a clock and a thread."""

from collections import deque
from concurrent.futures import Future


class Link:
    """Keeps its order, but may drop, repeat and delay. What is in flight is lost when it is cut.

    Attributes:
        seconds_each: How long an item takes to cross. If items come faster, they queue at the sender.
        delay: How long the item that is being delivered has taken.
    """

    def __init__(self, world, deliver):
        self._world, self._deliver, self._queue, self._cuts = world, deliver, deque(), 0
        self.seconds_each = self.delay = 0.0

    @property
    def is_idle(self):
        return not self._queue

    def send(self, item, *, may_drop=True):
        world, rng = self._world, self._world.rng
        for _ in range(rng.choices([0, 1, 2], [world.faults * may_drop, 1, world.faults])[0]):
            delay = rng.uniform(0, 2.5) if rng.random() < world.faults / 3 else 0.001
            self._queue.append((world.now, delay, item))
            if len(self._queue) == 1:
                self._schedule()

    def cut(self):
        self._queue.clear()
        self._cuts += 1

    def _schedule(self):
        world, cuts, (sent, delay, _) = self._world, self._cuts, self._queue[0]
        world.at(
            max(sent + delay, world.now + self.seconds_each), lambda: cuts == self._cuts and self._arrive()
        )

    def _arrive(self):
        sent, _, item = self._queue.popleft()
        if self._queue:
            self._schedule()
        self.delay = self._world.now - sent
        self._deliver(item)


class Clock:
    """Differs from the world's by an offset, a drift, and any steps that are added to `offset`."""

    def __init__(self, world, offset, drift):
        self._world, self.offset, self._drift = world, offset, drift

    def __call__(self):
        return self.offset + self._world.now * (1 + self._drift)


class SlowJob(Future):
    """Work that another thread gets round to in the end, or when its result is demanded."""

    def __init__(self, world, work):
        super().__init__()
        self._work = work
        world.at(world.now + world.rng.uniform(0, 0.3), self.result)

    def result(self, timeout=None):
        if not self.done():
            self.set_result(self._work())
        return super().result()
