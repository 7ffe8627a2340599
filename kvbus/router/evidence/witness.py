"""Follows requests from their prediction to the engine's answer, and reports the verdicts that are evidence."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvbus.base.terms import LIVE, LONGEST_LAG, Tier, TierMatch
from kvbus.consumer.follower import Follower
from kvbus.consumer.prompts import TokenPrompt
from kvbus.consumer.replica import Replica
from kvbus.router.evidence.journal import Journal
from kvbus.router.evidence.races import Course, PromptEntries, Sibling
from kvbus.stream.messages import MOST_VERDICTS, Description, Notice, Verdict, Verdicts
from kvbus.upstream.tokenizer.routes import Origin

_TICK = 0.5  # seconds
_MOST_KEPT_PROMPTS = 256
_MOST_KEPT_TOKENS = 1 << 20
_MOST_ENDED = 4096
_UPHEAVALS = ("clears", "losses", "resets")  # a worker's counters


@dataclass(eq=False, kw_only=True)
class Watch:
    """One request at one worker. It holds no token, so that a record may carry it."""

    replica: Replica = field(repr=False)
    worker: Description
    counters: Mapping[str, int]
    origin: Origin
    tier: Tier
    sequence: int  # of the last update before it was booked
    ended: float = math.inf
    sibling: Sibling = None
    sibling_sequence: int = 0


class Witness:
    """A verdict that could be a race waits until all events of its time must have arrived, and is then checked.

    The check needs the prompt, and only so many are kept. Under load the verdicts are therefore a sample.
    """

    def __init__(self, follower: Follower, clock: Callable[[], float]) -> None:
        self._follower = follower
        self._clock = clock
        self._journal = Journal()
        follower.on_update = self._journal.add
        # A request that never reports, such as one that is moved to another worker, leaves these two by itself.
        self._prompts: WeakKeyDictionary[Watch, TokenPrompt] = WeakKeyDictionary()
        self._latest_to_need: WeakValueDictionary[int, Watch] = WeakValueDictionary()
        self._just_ended: deque[Watch] = deque(maxlen=_MOST_ENDED)
        self._kept_tokens = (
            0  # until the next tick, this also counts requests that have left without a report
        )
        self._waiting: deque[tuple[float, Watch, Verdict]] = deque()  # each with when to check it
        self._unsent: dict[str, list[Verdict]] = {}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_TICK)
                self.tick()
        finally:
            self._follower.on_update = None

    def notice(self, worker: str, notices: Sequence[str]) -> None:
        """Tell the worker's bridge the `Dialect.notices` of a request, which change what its events mean."""
        self._follower.send_reports(Notice, {worker: (list(notices),)})

    def watch(self, worker: str, prompt: TokenPrompt, origin: Origin, match: TierMatch) -> Watch | None:
        """Begin to follow a request that has just been booked. `prompt` has its adapter as this worker takes it."""
        replica = self._follower.replicas.get(worker)
        described = replica.description if replica else None
        if not (replica and described and self._is_comparable(replica, described)):
            return None
        watch = Watch(
            replica=replica,
            worker=described,
            counters=replica.counters,
            origin=origin,
            tier=Tier(match.index(match.remote)),
            sequence=replica.sequence,
        )
        first_missing = tuple(prompt.ids[match.gpu : match.gpu + described.block_size])
        self._find_sibling(watch, hash((worker, prompt.adapter, prompt.salt, match.gpu, first_missing)))
        if origin != "imitated" and self._has_room(prompt.length):
            self._prompts[watch] = prompt
            self._kept_tokens += prompt.length
        return watch

    def end(self, watch: Watch, *, will_report: bool) -> None:
        """The worker's part is over. Its report may come later, as some engines leave out a hit of 0."""
        watch.ended = self._clock()
        self._just_ended.append(watch)
        if not will_report:
            self._forget(watch)

    def report(self, watch: Watch, *, prompt_tokens: int, predicted: int, reported: int) -> None:
        """Take the engine's figure, for a prompt of the length that the router had."""
        if watch not in self._prompts:
            return
        verdict = Verdict(prompt_tokens, predicted, min(reported, prompt_tokens), watch.tier)
        is_plain = verdict.errs(watch.worker.block_size) is None and watch.tier is Tier.GPU
        if is_plain and watch.origin == "engine":
            self._forget(watch)
            self._send_soon(watch, verdict)
        else:
            self._waiting.append((self._clock() + LONGEST_LAG, watch, verdict))

    def tick(self) -> None:
        now = self._clock()
        while self._waiting and self._waiting[0][0] <= now:
            _, watch, verdict = self._waiting.popleft()
            if self._is_evidence(watch, verdict):
                self._send_soon(watch, verdict)
            self._forget(watch)
        while self._just_ended and self._just_ended[0].ended < now - LONGEST_LAG:
            self._just_ended.popleft()
        self._kept_tokens = sum(prompt.length for prompt in self._prompts.values())
        self._journal.trim(set(self._follower.replicas))
        unsent, self._unsent = self._unsent, {}
        if unsent:
            self._follower.send_reports(Verdicts, {name: (verdicts,) for name, verdicts in unsent.items()})

    def _is_comparable(self, replica: Replica, worker: Description) -> bool:
        # Another rank may serve a request that no header directs, and a decode worker counts what it was handed.
        is_addressed = bool(worker.headers) or replica.name == (worker.instance or replica.name)
        is_live = self._follower.state_of(replica) == LIVE
        return is_live and is_addressed and worker.role != "decode" and worker.block_size > 0

    def _find_sibling(self, watch: Watch, first_missing_block: int) -> None:
        other = self._latest_to_need.get(first_missing_block)
        self._latest_to_need[first_missing_block] = watch
        if other and other.ended == math.inf:
            watch.sibling = other.sibling = "running"
        elif other and other.ended > self._clock() - LONGEST_LAG:
            watch.sibling = "ended"
            watch.sibling_sequence = other.sequence

    def _has_room(self, tokens: int) -> bool:
        return len(self._prompts) < _MOST_KEPT_PROMPTS and self._kept_tokens + tokens <= _MOST_KEPT_TOKENS

    def _forget(self, watch: Watch) -> None:
        if prompt := self._prompts.pop(watch, None):
            self._kept_tokens -= prompt.length

    def _is_evidence(self, watch: Watch, verdict: Verdict) -> bool:
        replica = watch.replica
        newest = replica.sequence  # the journal gets each update first, so it cannot be behind this
        updates = self._journal.updates(replica.name, replica.epoch)
        later = [each for each in updates if watch.sequence < each.sequence <= newest]
        changed = {key for key, value in replica.counters.items() if value != watch.counters.get(key, 0)}
        is_whole = len(later) == newest - watch.sequence and self._follower.state_of(replica) == LIVE
        if not is_whole or changed.intersection(_UPHEAVALS):
            return False
        course = Course(
            verdict=verdict,
            entries=PromptEntries(self._prompts[watch], watch.worker, self._follower.canonical),
            worker=watch.worker,
            earlier=[each for each in updates if each.sequence <= watch.sequence],
            later=later,
            sibling=watch.sibling,
            sibling_sequence=watch.sibling_sequence,
            blocks_returned="returned" in changed,
        )
        return not course.may_be_a_race and (watch.origin == "engine" or course.engine_stored_these_tokens)

    def _send_soon(self, watch: Watch, verdict: Verdict) -> None:
        name = watch.replica.name
        if self._follower.replicas.get(name) is not watch.replica:  # its engine or its bridge has restarted
            return
        verdicts = self._unsent.setdefault(name, [])
        if len(verdicts) < MOST_VERDICTS:
            verdicts.append(verdict)
