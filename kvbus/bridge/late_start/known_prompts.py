"""Hands each worker's `PromptRecognizer` the prompts that the bridge knows, and gives it time to hash them."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import Throttle
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.worker import BridgeWorker
from kvbus.bridge.late_start.hot_prompts import HotPrompts
from kvbus.bridge.late_start.prompt_file import HotPrompt
from kvbus.bridge.late_start.recognizer import HashBudget, KnownPrompt, PromptRecognizer, RoutedPrompts
from kvbus.plugin import Prompt
from kvbus.upstream.engine_http import EngineHttp

log = logging.getLogger("kvbus")

_INTERVAL, _RETRY_INTERVAL = 0.1, 5.0  # seconds


class RunningEngine(Protocol):
    @property
    def http(self) -> EngineHttp: ...

    @property
    def feeds(self) -> Sequence[Feed]: ...


class KnownPrompts:
    def __init__(self, publisher: Publisher, hot: Sequence[HotPrompt]) -> None:
        self._publisher, self._hot = publisher, HotPrompts(hot) if hot else None
        self._budget = HashBudget(time.monotonic)
        self._routed = RoutedPrompts()
        self._recognizers: dict[BridgeWorker, PromptRecognizer] = {}

    def routed(self, worker: BridgeWorker, prompt: Prompt) -> None:
        ledger = worker.idle_ledger
        if not (ledger and ledger.complete):
            self._recognizer_of(worker).routed(prompt)

    def tick(self) -> None:
        self._routed.expire(self._budget.clock())
        for worker, recognizer in list(self._recognizers.items()):
            if self._publisher.workers.get(worker.identity.name) is not worker:
                del self._recognizers[worker]
            elif recognizer.tick():
                self._publisher.changed(worker)

    async def tokenize_hot_prompts(self, instances: Mapping[str, RunningEngine]) -> None:
        """Keep each worker supplied with the operator's prompts, as engines and their adapters come and go."""
        supplied: dict[BridgeWorker, Profile] = {}
        warnings = Throttle()
        while self._hot:
            failed = False
            for instance in list(instances.values()):
                workers = [
                    worker for feed in instance.feeds for worker in feed.workers if worker.state == "live"
                ]
                if due := [worker for worker in workers if supplied.get(worker) != worker.profile]:
                    profile = due[0].profile
                    try:
                        self._supply(due, await self._hot.for_engine(profile, instance.http))
                        supplied |= dict.fromkeys(due, profile)
                    except KvbusError as error:
                        if warnings.allows(profile.instance, time.monotonic()):
                            log.warning(
                                "%s: the prompts could not be tokenized yet: %s", profile.instance, error
                            )
                        failed = True
            supplied = {worker: supplied[worker] for worker in self._recognizers if worker in supplied}
            await asyncio.sleep(_RETRY_INTERVAL if failed else _INTERVAL)

    def _supply(self, workers: Sequence[BridgeWorker], prompts: Sequence[KnownPrompt]) -> None:
        for worker in workers:
            recognizer = self._recognizer_of(worker)
            if recognizer.supply(prompts):
                log.info("%s: %d hot prompts are known", worker.identity.name, len(prompts))

    def _recognizer_of(self, worker: BridgeWorker) -> PromptRecognizer:
        if worker not in self._recognizers:
            self._recognizers[worker] = PromptRecognizer(worker, self._budget, self._routed)
        return self._recognizers[worker]
