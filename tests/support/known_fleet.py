"""Simulated engines behind the real ledger, follower and explainer, with a naive record of what really happened."""

from array import array
from collections import Counter
from itertools import count
from random import Random

from kvbus.analytics.causes.explainer import Explainer, RoutedPrompt
from kvbus.analytics.causes.history import BlockHistory
from kvbus.base.hashing import canonical_hash
from kvbus.consumer.follower import Follower
from kvbus.consumer.prompts import TokenPrompt
from kvbus.consumer.view import View
from kvbus.plugin import BlocksStored, Need, Scope, Tokens
from kvbus.plugin.ledger import BridgeLedger
from kvbus.sim.clock import Clock
from kvbus.sim.rank import Generation, Rank, block_keys
from kvbus.sim.spec import EngineSpec, Timing
from kvbus.stream import codec
from kvbus.stream.messages import Description, Update
from kvbus.upstream.turns import read_turns

BLOCK = 16
CANONICAL = canonical_hash(b"")
EXACT = Description(
    engine="e", model="m", fingerprint=CANONICAL.fingerprint, state="live", accuracy="exact", block_size=BLOCK
)
BLOCKS, STATES = 0, 1  # the cache groups


class Worker:
    """With `needs_states` it is like a Mamba model that saves its state only at a prompt's last whole block."""

    def __init__(self, fleet, name):
        self.fleet, self.name, self.epoch = fleet, name, next(fleet.epochs)
        self.rank = Rank(fleet.clock, fleet.engine, Timing(prefill_token_ms=0.1), self._on_events)
        self.held = set()
        self.states = {}  # the keys of each prompt whose state it has, by the last
        self._sequence = count(1)
        self._ledger = BridgeLedger(CANONICAL, "m")
        self._ledger.group(BLOCKS, BLOCK, Need.every_block())
        if fleet.needs_states:
            self._ledger.group(STATES, BLOCK, Need.last(1))
        self._publish()

    def resumable(self, keys):
        """How many of these blocks it can take from its cache."""
        blocks = next((at for at, key in enumerate(keys) if key not in self.held), len(keys))
        while blocks and self.fleet.needs_states and keys[blocks - 1] not in self.states:
            blocks -= 1
        return blocks

    def useful(self):
        """The blocks from which some prompt could resume, there or further on."""
        return set().union(*self.states.values()) if self.fleet.needs_states else self.held

    def save_state(self, keys):
        if self.fleet.needs_states and keys[-1] not in self.states:
            self.states[keys[-1]] = keys
            self._ledger.hold(keys[-1:], STATES)
            self._publish()

    def _on_events(self, events):
        for event in events:
            if isinstance(event, BlocksStored):
                self.held.update(event.hashes)
                self._ledger.name(
                    event.hashes, Tokens(event.tokens), BLOCK, parent=event.parent, scope=event.scope
                )
                self._ledger.hold(event.hashes)
                continue
            before = set(self.useful())
            self.held.difference_update(event.hashes)
            self._ledger.drop(event.hashes)
            if states := [key for key in event.hashes if self.states.pop(key, None)]:
                self._ledger.drop(states, STATES)
            self.fleet.ends |= dict.fromkeys(before - self.useful(), "evicted")
        self._publish()

    def _publish(self):
        update = Update(self.name, self.epoch, next(self._sequence), *self._ledger.flush(), EXACT)
        self.fleet.follower.receive(self.fleet, codec.encode_one(update))


class KnownFleet:
    """It routes to the best match or, now and then, at random. It is also the follower's peer.

    Attributes:
        ends: What last took each block from a worker.
        true: The missed tokens by their true cause.
        right: Those of them to which the explainer gave that cause.
    """

    name = "bridge"
    relayed = False

    def __init__(self, *, workers, blocks, needs_states):
        self.clock, self.epochs, self.needs_states = Clock(), count(1), needs_states
        self.engine = EngineSpec(block_size=BLOCK, blocks=blocks, max_sequences=2)
        self.follower = Follower(CANONICAL, lambda: 0.0, Random(1))
        self.follower.watcher = history = BlockHistory()
        self.ends = {}
        self.true, self.right = Counter(), Counter()
        self.workers = {f"w{n}": Worker(self, f"w{n}") for n in range(workers)}
        self._explainer = Explainer(CANONICAL, self.follower.index, history)
        self._computed_texts = set()
        self._random = Random(2)

    def ask(self, payload):
        pass

    def restart_an_idle_worker(self):
        if idle := [worker for worker in self.workers.values() if not len(worker.rank)]:
            worker = self._random.choice(idle)
            self.ends |= dict.fromkeys(worker.useful(), "lost")
            self.workers[worker.name] = Worker(self, worker.name)

    def send(self, body, text, *, salt, earlier, on_answer):
        """`earlier` is the text of the conversation's last prompt, which only its client knows."""
        tokens = array("I", list(text))
        prompt = TokenPrompt(tokens, "m", salt=salt)
        matches = {name: match.remote for name, match in prompt.match(View(self.follower)).items()}
        names = self._random.sample(list(self.workers), len(self.workers))
        worker = self.workers[
            names[0] if self._random.random() < 0.2 else max(names, key=lambda n: matches.get(n, 0))
        ]
        lookup = self._explainer.look_up(
            RoutedPrompt(
                prompt=prompt,
                length=len(tokens),
                worker=worker.name,
                description=EXACT,
                predicted=matches.get(worker.name, 0),
                matches=matches,
                turns=read_turns(body),
            )
        )
        keys, texts = block_keys(tokens, BLOCK, Scope(salt=salt)), block_keys(tokens, BLOCK, Scope())
        causes = self._true_causes(worker, keys, texts, text, earlier)
        request = Generation(
            prompt=len(tokens),
            output=1,
            keys=keys,
            tokens=tokens,
            scope=Scope(salt=salt),
            adapter_id=None,
            is_cut_short=False,
        )

        def answered():
            hit = worker.resumable(keys[: request.cached_tokens // BLOCK]) * BLOCK
            worker.save_state(keys)
            self._computed_texts.update(texts)
            account = lookup.account(hit)
            assert sum(account.misses.values()) == len(tokens) - hit
            self.true += (true := Counter(causes[hit:]))
            self.right += true & Counter(account.misses)
            on_answer()

        worker.rank.submit(request, answered)

    def _true_causes(self, worker, keys, texts, text, earlier):
        """The cause of each token, if it should miss."""
        usable = keys[: (len(text) - 1) // BLOCK]
        own = worker.resumable(usable)
        best = max(each.resumable(usable) for each in self.workers.values())
        useful = set().union(*(each.useful() for each in self.workers.values()))
        causes = []
        for at, key in enumerate(usable):
            if at < best:
                cause = "evicted_waiting" if at < own else "elsewhere"
            elif key in useful:
                cause = "no_state" if self.needs_states else "elsewhere"
            elif key in self.ends or texts[at] in self._computed_texts:
                cause = self.ends.get(key, "other_scope")
            else:
                break
            causes += [cause] * BLOCK
        repeated = "partial_block" if text.startswith(earlier) else "changed_prompt"
        causes += [repeated] * (min(len(earlier), len(text)) - len(causes))
        return causes + ["new_text"] * (len(text) - len(causes))
