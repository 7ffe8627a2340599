"""The real bridge and consumer logic, between a model engine and links that fail. No sockets and no clock.

After every delivery:
- the bridge claims no more than the engine had as of the newest batch that has reached it, and just that
  if it says `exact`;
- the consumer claims no more than the bridge did as of the newest message that has reached it;
- neither claims anything for a party whose silence or broken connection it can have noticed.
Once the faults stop, the consumer equals the bridge, and the engine too if the worker says `exact`.
"""

import heapq
import itertools
from collections import deque
from random import Random

import msgspec

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.logic import checkpoint
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus.stream import codec
from support.cache_engine import CacheEngine, prompts
from support.rig import MODEL

TICK = 0.25
LARGEST = 90  # ten entries in a page, so that snapshots and large updates take several
DEPTH = 6


class Link:
    """Keeps its order, but may drop, repeat and delay. What is in flight is lost when it is cut."""

    def __init__(self, world, deliver):
        self._world, self._deliver, self._free_at, self._cuts = world, deliver, 0.0, 0

    def send(self, item):
        world, rng, cuts = self._world, self._world.rng, self._cuts
        for _ in range(rng.choices([0, 1, 2], [world.faults, 1, world.faults])[0]):
            delay = rng.uniform(0, 2.5) if rng.random() < world.faults / 3 else 0.001
            self._free_at = max(self._free_at, world.now + delay)
            world.at(self._free_at, lambda: cuts == self._cuts and self._deliver(item))

    def cut(self):
        self._cuts, self._free_at = self._cuts + 1, 0.0


class Engine:
    def __init__(self, world):
        self.world, self.cache, self.kept = world, CacheEngine(20), deque(maxlen=world.keep)
        self.truths = []  # the answers after each batch

    def answers(self):
        return [self.cache.cached(prompt) for prompt in self.world.prompts]

    def work(self):
        world, rng = self.world, self.world.rng
        events = self.cache.clear() if rng.random() < 0.02 else None
        events = events or self.cache.serve(rng.choice(world.prompts), rng.randint(1, DEPTH))
        batch = (len(self.truths), msgspec.msgpack.encode([world.now, events, 0]))
        self.truths.append(self.answers())
        self.kept.append(batch)
        if world.bridge.engine is self:
            world.bridge.live.send(batch)


class Bridge:
    name = "the bridge"

    def __init__(self, world, saved):
        self.world, self.engine, self.newest = world, None, -1
        self.live, self.replay = Link(world, self._on_live), Link(world, self._on_replay)
        self.stream, self.pages = (
            Link(world, lambda payload: world.consumer.receive(self, payload)) for _ in "ab"
        )
        self.requests = Link(world, self._on_request)
        self.mirror = Follower(canonical_hash(), float, Random(0))  # hears everything, at once
        self.publisher = Publisher(
            canonical_hash(),
            first_epoch=int(world.now * 1e6) + 1,
            heartbeat=1,
            clock=lambda: world.now,
            send=self._publish,
        )
        plugin = installed().engine("vllm")
        profile = Profile("w", plugin, plugin.options(), MODEL)
        self.feed = Feed(
            self.publisher,
            profile,
            RankIdentity("w"),
            request_replay=self._ask_engine if world.keep else None,
        )
        if saved:
            self.feed.resume(checkpoint.decode(saved))

    def connect(self, engine):
        self.live.cut()
        self.replay.cut()
        if self.engine:
            self.feed.on_connection(False, self.world.now)
        self.engine, self.newest = engine, -1
        if engine:
            self.feed.on_connection(True, self.world.now)
        self.settle()

    def ask(self, request):
        self.requests.send(request)

    def _ask_engine(self, start):
        self.replay.cut()
        for batch in (*(batch for batch in self.engine.kept if batch[0] >= start), (2**64 - 1, b"")):
            self.replay.send(batch)

    def _on_live(self, batch):
        self.newest = max(self.newest, batch[0])
        self.feed.on_message(*batch, self.world.now)
        self.settle()

    def _on_replay(self, batch):
        self.feed.on_replay_frames([b"", batch[0].to_bytes(8), batch[1]], self.world.now)
        self.settle()

    def _on_request(self, request):
        for page in self.publisher.answer(request, LARGEST) if self.world.bridge is self else ():
            self.pages.send(page)

    def _publish(self, _model, payload):
        self._tell_mirror(payload)
        if self.world.bus_up:
            self.stream.send(payload)

    def _tell_mirror(self, payload):
        peer = self.world.mirror_peer
        for message in codec.decode(payload):
            self.mirror.receive(peer, codec.encode_one(message))
            self.world.published[message.epoch, message.sequence] = self.answers()

    def answers(self):
        return self.world.ask(self.mirror)

    def settle(self):
        self.publisher.flush(LARGEST)
        while asked := self.world.mirror_peer.asked:  # only after a checkpoint, whose entries are not sent
            self._tell_mirror(self.publisher.answer(asked.pop(), 1 << 20)[0])
        (worker,), answers = self.feed.workers, self.answers()
        if not self.engine or worker.state != "live":
            assert not any(answers), "the bridge claims blocks of an engine that it has lost"
            return
        last = self.feed.progress[0][-1]
        newest = max(self.newest, last[0] if last else -1)
        truth = self.engine.truths[newest] if 0 <= newest < len(self.engine.truths) else [0] * len(answers)
        assert all(map(int.__le__, answers, truth)), "the bridge over-claims"
        assert worker.description.accuracy != "exact" or answers == truth, "the bridge is not exact"


class MirrorPeer:
    name = "the mirror"

    def __init__(self):
        self.asked = []

    def ask(self, request):
        self.asked.append(request)


class Consumer:
    def __init__(self, world):
        self.world, self.follower = world, Follower(canonical_hash(), lambda: world.now, world.rng)
        self.newest, self.heard_at = {}, world.now  # by bridge

    def receive(self, bridge, payload):
        self.follower.receive(bridge, payload)
        self.heard_at = self.world.now
        replica = self.follower.replicas.get("w")
        if replica and replica is not self.newest.get("of"):  # it has dropped the worker, and all it knew
            self.newest = {"of": replica}
        for message in codec.decode(payload):
            self.newest[bridge] = max(self.newest.get(bridge, (0, 0)), (message.epoch, message.sequence))
        self.check()

    def check(self):
        answers = self.world.ask(self.follower)
        if any(answers):
            assert self.world.now - self.heard_at <= 3 + TICK, "the consumer claims blocks of a silent bridge"
            bound = self.world.published[self.newest[self.follower.replicas["w"].peer]]
            assert all(map(int.__le__, answers, bound)), "the consumer over-claims"


class World:
    def __init__(self, seed):
        rng = self.rng = Random(seed)
        self.now, self._agenda, self._order = 0.0, [], itertools.count()
        self.faults, self.keep = rng.choice([0, 0.03, 0.15]), rng.choice([0, 3, 10_000])
        self.checkpoints, self.brokered = rng.random() < 0.6, rng.random() < 0.5
        self.prompts, self.published, self.saved = prompts(6, DEPTH, rng), {}, None
        self.bus_up = self.engine_up = True
        self.mirror_peer = MirrorPeer()
        self.engine, self.consumer, self.bridge = Engine(self), Consumer(self), Bridge(self, None)

    def ask(self, follower):
        if not follower.models_by_name:
            return [0] * len(self.prompts)
        view = View(follower)
        return [view.match(prompt, MODEL).get("w", 0) for prompt in self.prompts]

    def at(self, time, action):
        heapq.heappush(self._agenda, (time, next(self._order), action))

    def run(self):
        """Gives the worker's accuracy at the end."""
        for tick in range(60):
            if self.rng.random() < 0.12:
                self._fault()
            self._tick(tick, self.rng.choice([0, 0, 1, 3]))
        self.faults, self.bus_up, self.engine_up = 0, True, True
        for tick in range(70):
            # Without replay, only a further batch can show that the last one was lost.
            self._tick(tick, tick == 12 and not self.keep)
        status = View(self.consumer.follower).workers()["w"]
        assert status.state == "live"
        assert self.ask(self.consumer.follower) == self.bridge.answers(), (
            "the consumer does not equal the ledger"
        )
        assert status.accuracy != "exact" or self.bridge.answers() == self.engine.answers(), "it is not exact"
        return status.accuracy

    def _tick(self, number, batches):
        bridge, end = self.bridge, self.now + TICK
        if self.engine_up and bridge.engine is None and self.rng.random() < 0.7:
            bridge.connect(self.engine)
        for _ in range(batches):
            self.now += 0.001
            self.engine.work()
        while self._agenda and self._agenda[0][0] <= end:
            time, _, action = heapq.heappop(self._agenda)
            self.now = max(self.now, time)
            action()
        self.now = end
        bridge.feed.tick(self.now)
        bridge.settle()
        if number % 4 == 0:
            bridge.publisher.send_heartbeats(LARGEST)
        if self.checkpoints and number % 6 == 0:
            self.saved = b"".join(checkpoint.encode(bridge.feed.save()))
        self.consumer.follower.tick()
        self.consumer.check()

    def _fault(self):
        fault = self.rng.choice(
            ["engine", "engine", "bridge", "bridge", "consumer", "engine link", "bus link"]
        )
        if fault in ("engine", "engine link"):
            self.bridge.connect(None)
        if fault == "engine":
            # A new life that gets as far as the old one did, so that its next number is the expected one.
            catch_up = self.rng.choice([0, 2, len(self.engine.truths)])
            self.engine = Engine(self)
            for _ in range(catch_up):
                self.now += 0.001
                self.engine.work()
        elif fault == "engine link":
            self.engine_up = not self.engine_up
        elif fault == "consumer":
            self.consumer = Consumer(self)
        else:
            old = self.bridge
            for link in (
                old.stream,
                old.pages,
                old.requests,
                *([old.live, old.replay] * (fault == "bridge")),
            ):
                link.cut()
            if not self.brokered:  # with no server between them, the consumer sees the connection break
                self.consumer.follower.gone(old)
            if fault == "bridge":
                self.bridge = Bridge(self, self.saved)
            else:
                self.bus_up = not self.bus_up
