"""The real bridge and consumer logic, between a model engine and links that fail. No sockets and no clock.

After every delivery:
- the bridge claims no more than the engine had as of the newest batch that has reached it, and just that
  if it says `exact`;
- the consumer claims no more than the bridge did as of the newest message that has reached it;
- neither claims anything for a party whose silence, broken connection or slow link it can have noticed;
- no block that an operator has reset comes back.
Once the faults stop, the consumer equals the bridge, and the engine too if the worker says `exact`.
"""

import heapq
import itertools
from collections import deque
from random import Random

import msgspec

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.commands import Commands
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.lag import LagMeter
from kvbus.bridge.events.ledger_queue import Threads
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.responder import BridgeResponder
from kvbus.bus.interfaces import Requester
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus.stream import codec
from kvbus.stream.messages import Goodbye, Outcome, Reset, Snapshot
from support.cache_engine import CacheEngine, prompts
from support.rig import MODEL
from support.unreliable import Clock, Link, SlowJob

TICK = 0.25
LARGEST = 90  # ten entries in a page, so that snapshots and large updates take several
DEPTH = 6
STALEST = 4.5  # seconds: the limit of 3, with time to notice


class Engine:
    def __init__(self, world):
        self.world, self.cache, self.kept = world, CacheEngine(20), deque(maxlen=world.keep)
        self.truths = []  # the answers after each batch
        self.clock = Clock(world, world.rng.choice([0, -3600, 1e9]), world.rng.choice([0, -0.05, 0.05]))
        self.is_reset = False  # whether it was cleared with no event

    def answers(self):
        return [self.cache.cached(prompt) for prompt in self.world.prompts]

    def work(self):
        world, rng = self.world, self.world.rng
        events = self.cache.clear() if rng.random() < 0.02 else None
        events = events or self.cache.serve(rng.choice(world.prompts), rng.randint(1, DEPTH))
        batch = (len(self.truths), msgspec.msgpack.encode([self.clock(), events, 0]))
        self.truths.append(self.answers())
        self.kept.append(batch)
        if world.bridge.engine is self:
            world.bridge.live.send(batch)
            world.bridge.on_probe(batch)

    def clear_silently(self):
        self.cache.clear()
        self.truths, self.is_reset = [self.answers()] * len(self.truths), True


class Bridge:
    name = "the bridge"

    def __init__(self, world, saved):
        self.world, self.engine, self.newest, self.relayed = world, None, -1, world.brokered
        self.live, self.replay = Link(world, self._on_live), Link(world, self._on_replay)
        self.stream, self.pages = (
            Link(world, lambda sent: world.consumer.receive(self, *sent)) for _ in "ab"
        )
        self.requests = Link(world, self._on_request)
        self.mirror = Follower(canonical_hash(), float, Random(0))  # hears everything, at once
        self._first_delay = self._late_since = None
        self._live_at, self._is_probing, self._flushed = 0.0, False, -1
        threads = Threads(lambda work: SlowJob(world, work), lambda step: world.at(world.now, step), 12)
        self.publisher = Publisher(
            canonical_hash(),
            first_epoch=int(world.now * 1e6) + 1,
            heartbeat=1,
            clock=lambda: world.now,
            send=self._publish,
            threads=threads if world.threaded else None,
        )
        plugin = installed().engine("vllm")
        self.meter = LagMeter(lambda: world.now, can_probe=True)
        self.feed = Feed(
            self.publisher,
            Profile("w", plugin, plugin.options(), MODEL),
            RankIdentity("w"),
            request_replay=self._ask_engine if world.keep else None,
            lag_meter=self.meter,
        )
        self.commands = Commands(self.publisher, lambda: [self.feed], self.save_now)
        self.responder = BridgeResponder(self.publisher, self.commands)
        if saved:
            feed_state.resume(self.feed, file_format.decode(saved))

    def save_now(self, feed, then=lambda problem: None):
        def write(state):
            world = self.world
            if saved := world.checkpoints and not world.disk_full and world.bridge is self:
                world.saved = b"".join(file_format.encode(state))
            then("" if saved else "not saved")

        feed_state.save(feed, write)

    def tick(self):
        self.feed.tick(self.world.now)
        self.commands.tick()
        self._is_probing = self.meter.wants_probe
        self.settle()
        # The first batch of a connection is taken to be fresh, so its delay can go unnoticed.
        if self._late_since and self._live_at - self._late_since > 1 and self.world.now - self._live_at < 1:
            assert not any(self.answers()), "the bridge over-claims, as it is far behind the engine"

    def on_probe(self, batch):
        if self._is_probing:
            self.meter.probed(batch[0], self.world.now)
            self._is_probing = False

    def connect(self, engine):
        self.live.cut()
        self.replay.cut()
        if self.engine:
            self.feed.on_connection(False, self.world.now)
        self.engine, self.newest, self._flushed = engine, -1, -1
        self._first_delay = self._late_since = None
        self._is_probing = False
        if engine:
            self.feed.on_connection(True, self.world.now)
        self.settle()

    def ask(self, request):
        self.requests.send(request)

    def _ask_engine(self, start):
        self.replay.cut()
        answer = (*(batch for batch in self.engine.kept if batch[0] >= start), (2**64 - 1, b""))
        for number, batch in enumerate(answer):
            # A full queue never drops the start of an answer, and only a reset relies on that.
            self.replay.send(batch, may_drop=bool(number) or not self.engine.is_reset)

    def _on_live(self, batch):
        now, delay = self.world.now, self.live.delay
        self.newest = max(self.newest, batch[0])
        self._first_delay = delay if self._first_delay is None else self._first_delay
        is_late = delay > STALEST + self._first_delay and now - self._live_at < 1
        self._late_since, self._live_at = (self._late_since or now) if is_late else None, now
        self.feed.on_message(*batch, now)
        self.settle()

    def _on_replay(self, batch):
        self.feed.on_replay_frames([b"", batch[0].to_bytes(8), batch[1]], self.world.now)
        self.settle()

    def _on_request(self, request):
        link = self.stream if self.relayed else self.pages  # a server has one queue for each consumer

        def reply(page):
            (message,) = codec.decode(page)
            # While another thread has the ledger, the mirror cannot get a snapshot of its own.
            if isinstance(message, Snapshot) and self.mirror.replicas["w"].fetch:
                self._tell_mirror(message)
            link.send((page, None))

        if self.world.bridge is self:
            self.responder.answer(request, LARGEST, Requester(reply))

    def _publish(self, _model, payload):
        if self.world.bridge is self:
            for message in codec.decode(payload):
                self._tell_mirror(message)
            if self.world.bus_up:
                self.stream.send((payload, self.world.now))

    def _tell_mirror(self, message):
        timeless = message if isinstance(message, Goodbye) else msgspec.structs.replace(message, sent=None)
        self.mirror.receive(MirrorPeer, codec.encode_one(timeless))
        self.world.published[message.epoch, message.sequence] = self.answers()

    def answers(self):
        return self.world.ask(self.mirror)

    def settle(self):
        self.publisher.flush(LARGEST)
        (worker,), replica = self.feed.workers, self.mirror.replicas["w"]
        if replica.fetch and not worker.queue.busy:  # only after a checkpoint, whose entries are not sent
            beat = worker.heartbeat(3)
            head = beat.worker, beat.epoch, beat.sequence, beat.count, beat.digest, beat.description
            self._tell_mirror(Snapshot(*head, 0, *worker.ledger.native.snapshot()))
        answers = self.answers()
        if not self.engine or worker.state != "live":
            assert not any(answers), "the bridge claims blocks of an engine that it has lost"
            return
        last = self.feed.ranks.first.sequencer.last
        newest = max(self.newest, last[0] if last else -1)
        if not worker.queue.waiting:
            self._flushed = newest
        if replica.state != "live":
            assert worker.queue.waiting, "the worker is hidden for no reason"
            return
        # While another thread has the ledger, the answers may be those from when it took it.
        known = self.engine.truths
        truths = [
            known[n] if 0 <= n < len(known) else [0] * len(answers) for n in range(self._flushed, newest + 1)
        ]
        assert any(all(map(int.__le__, answers, truth)) for truth in truths), "the bridge over-claims"
        assert worker.stream.description.accuracy != "exact" or answers in truths, "the bridge is not exact"


class MirrorPeer:
    name, relayed = "the mirror", False

    @staticmethod
    def ask(request):
        pass


class Consumer:
    def __init__(self, world):
        self.world, self.clock = world, Clock(world, world.rng.uniform(0, 1e6), world.rng.choice([0, 0.01]))
        self.follower = Follower(canonical_hash(), self.clock, world.rng)
        self.newest, self.heard_at = {}, world.now  # by bridge
        self.sent_at, self.first_delay = {}, {}

    def receive(self, bridge, payload, sent_at):
        messages = codec.decode(payload)
        if sent_at is not None:
            self.first_delay.setdefault(bridge, 0 if bridge.relayed else self.world.now - sent_at)
        self.follower.receive(bridge, payload)
        replica = self.follower.replicas.get("w")
        if replica and replica is not self.newest.get("of"):  # it has dropped the worker, and all it knew
            self.newest = {"of": replica}
        for message in messages:
            if hasattr(message, "lag"):  # and not a pong
                self.heard_at = self.world.now
                self.sent_at[bridge] = max(self.sent_at.get(bridge, 0), message.sent)
                self.newest[bridge] = max(self.newest.get(bridge, (0, 0)), (message.epoch, message.sequence))
        self.check()

    def lose_connection(self, bridge):
        self.follower.gone(bridge)
        self.first_delay.pop(bridge, None)

    def check(self):
        answers = self.world.ask(self.follower)
        if any(answers):
            now, bridge = self.world.now, self.follower.replicas["w"].peer
            assert now - self.heard_at <= 3 + TICK, "the consumer claims blocks of a silent bridge"
            age = now - self.sent_at[bridge] - self.first_delay[bridge]
            assert age <= STALEST, "the consumer over-claims, as it is far behind the bridge"
            bound = self.world.published[self.newest[bridge]]
            assert all(map(int.__le__, answers, bound)), "the consumer over-claims"


class World:
    def __init__(self, seed):
        rng = self.rng = Random(seed)
        self.now, self._agenda, self._order = 0.0, [], itertools.count()
        self.faults, self.keep = rng.choice([0, 0.03, 0.15]), rng.choice([0, 3, 10_000])
        self.checkpoints, self.brokered = rng.random() < 0.6, rng.random() < 0.5
        self.prompts, self.published, self.saved = prompts(6, DEPTH, rng), {}, None
        self.bus_up = self.engine_up = True
        self.threaded, self.disk_full = rng.random() < 0.3, False
        self.unsaved_reset = None  # stands for the last reset, until the bridge confirms that it is saved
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
                self._break_something()
            if self.rng.random() < 0.1:
                self._disturb_something()
            self._tick(tick, self.rng.choice([0, 0, 1, 3]))
        self.faults, self.bus_up, self.engine_up = 0, True, True
        self.bridge.live.seconds_each = self.bridge.stream.seconds_each = 0.0
        for tick in range(70):
            # Without replay, only a further batch can show that the last one was lost.
            self._tick(tick, tick == 20 and not self.keep)
        self.bridge.feed.workers[0].queue.finish()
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
        bridge.tick()
        if number % 4 == 0:
            bridge.publisher.send_heartbeats(LARGEST)
        if self.checkpoints and number % 6 == 0:
            bridge.save_now(bridge.feed)
        self.consumer.follower.tick()
        self.consumer.check()

    def _disturb_something(self):
        rng, bridge = self.rng, self.bridge
        match rng.choice(["slow engine link", "slow bus", "engine clock", "consumer clock", "reset", "disk"]):
            case "slow engine link":
                bridge.live.seconds_each = rng.choice([0, 0.5, 0.9])
            case "slow bus":
                bridge.stream.seconds_each = rng.choice([0, 0.5, 0.9])
            case "engine clock":
                self.engine.clock.offset += rng.choice([-3600, -5, -0.5, 2, 5, 3600])
            case "consumer clock":  # to the consumer, this is the same as a bridge whose clock stood still
                self.consumer.clock.offset += rng.choice([0.5, 1.5, 60])
            case "disk":
                self.disk_full = not self.disk_full
            # A batch that is on its way, and not known to be late, cannot be told from a new one.
            case "reset" if bridge.live.is_idle:
                self._reset()

    def _reset(self):
        def hear(payload):
            (answer,) = codec.decode(payload)
            if isinstance(answer, Outcome) and not answer.error and self.unsaved_reset is attempt:
                self.unsaved_reset = None

        attempt = self.unsaved_reset = object()
        self.engine.clear_silently()
        self.bridge.responder.answer(
            codec.encode_one(Reset("w", 0, 0, wants_outcome=True)), LARGEST, Requester(hear)
        )
        self.bridge.settle()

    def _break_something(self):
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
            if not self.brokered:
                self.bridge.stream.cut()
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
                self.consumer.lose_connection(old)
            if fault == "bridge":
                self.bridge = Bridge(self, self.saved)
                if self.unsaved_reset:  # the operator was not told that it had worked, and tries again
                    self._reset()
            else:
                self.bus_up = not self.bus_up
