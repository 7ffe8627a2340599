"""Plays excerpts of the engines' recordings to a real bridge, from stand-in engines.

The traffic of one worker is a list of steps. Each is a message of the engine's, or a probe: a prompt with the
engine's own answer at that point. Each release's checkpoint was taken after the first `cut` steps.
"""

from base64 import b64decode
from collections import deque
from contextlib import ExitStack, contextmanager

import kvbus
from harness.waiting import caught_up, until
from stored_data.folders import FIRST, read
from support.engines import CannedServer, ZmqEngine


def all_traffic():
    return {path.name.split(".")[0]: read(path) for path in sorted(FIRST.glob("traffic/*.json.gz"))}


def probes_in(steps):
    return [step for step in steps if "tokens" in step]


def history_of(traffic):
    """The payloads of the messages before the cut."""
    return [b64decode(step["message"]) for step in traffic["steps"][: traffic["cut"]] if "message" in step]


class StandIn:
    """One worker's engine. With `resumed` it is past the cut, and can replay only the last batch before it."""

    def __init__(self, name, traffic, stack, resumed):
        self.name, self.model, self.polled = name, traffic["model"], traffic["polled"]
        self.before, self.after = traffic["steps"][: traffic["cut"]], traffic["steps"][traffic["cut"] :]
        self.table = {"name": name} | {key: traffic[key] for key in ("engine", "model", "options")}
        self.sent = 0
        if self.polled:
            queue = deque()
            server = stack.enter_context(CannedServer({"/events": lambda: queue.popleft() if queue else []}))
            self.table["events"], self._send = f"{server.url}/events", queue.append
        else:
            self._zmq = stack.enter_context(ZmqEngine(keep=1, history=history_of(traffic) if resumed else ()))
            self.table |= {"events": self._zmq.events, "replay": self._zmq.replay}
            self._send = self._zmq.publish

    def wait_for_bridge(self, consumer):
        if not self.polled:
            self._zmq.wait_for_subscriber()

        def live():
            status = consumer.workers().get(self.name)
            return status and status.state == "live" and status.counters and status

        return until(live, lambda: f"{self.name} to be live: {consumer.workers().get(self.name)}")

    def send(self, steps):
        for step in steps:
            if "message" in step:
                self._send(b64decode(step["message"]))
                self.sent += 1

    def play(self, steps, consumer):
        """Yields each probe once the consumer has all the messages before it."""
        for step in steps:
            self.send([step])
            if "tokens" in step:
                caught_up(consumer, self.name, self.sent)
                yield step
        caught_up(consumer, self.name, self.sent)

    def tiers(self, index, probe):
        """What the index says that this worker would reuse, from each tier."""
        media = [kvbus.Media(**item) for item in probe["media"]]
        found = index.match_by_tier(probe["tokens"], self.model, probe["adapter"], probe["salt"], media)
        return list(found.get(self.name, (0, 0, 0, 0)))

    def cached(self, index, probe):
        return self.tiers(index, probe)[-1]

    @property
    def probes_at_cut(self):
        """Those that come before the next message, and so are answered by the cache as it was at the cut."""
        return self.after[: next(place for place, step in enumerate(self.after) if "message" in step)]


@contextmanager
def stand_ins(traffic, *, resumed=False):
    with ExitStack() as stack:
        yield [StandIn(name, each, stack, resumed) for name, each in traffic.items()]
