"""Ends the requests that wait for a frozen engine, long before their own time limit."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvbus.http.client.exchange import Exchange, NoResponse
from kvbus.http.client.pool import HttpClient
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.probes import Probes
from kvbus.router.fleet.worker import FleetWorker

log = logging.getLogger("kvbus")

# These count checks and not seconds, so that a pause of the router itself uses up only one.
_CHECK_EVERY = 1.0  # seconds
_ASK_AFTER = 3
_AVOID_AFTER = 8
_END_AFTER_IF_DOWN = 13
_END_AFTER = 23  # while its events go on, its server may only be held up by one heavy request


@dataclass
class _Silence:
    """An engine that has requests, and has given nothing for any."""

    answers: int  # its workers' count when that began
    # A server whose core is frozen still opens new streams, so only those that it had then can show life.
    watched: Collection[Exchange]
    checks: int = 0
    question: asyncio.Task[None] | None = None
    earlier: Collection[Exchange] = field(default_factory=set)  # those that it had before the question


@dataclass(kw_only=True)
class FreezeWatch:
    """A long prefill is silent too. So an engine counts as frozen only if it leaves a question unanswered as well."""

    fleet: Fleet
    http: HttpClient
    probes: Probes
    _silences: dict[str, _Silence] = field(default_factory=dict)  # by URL

    async def run(self) -> None:
        async with asyncio.TaskGroup() as questions:
            while True:
                await asyncio.sleep(_CHECK_EVERY)
                self.check(questions)

    def check(self, questions: asyncio.TaskGroup) -> None:
        engines: dict[str, list[FleetWorker]] = {}
        for worker in self.fleet.workers.values():
            engines.setdefault(worker.url, []).append(worker)
        for url in self._silences.keys() - self.http.exchanges.keys():
            self._forget(url)
        for url, exchanges in list(self.http.exchanges.items()):
            workers = engines.get(url, [])
            answers = sum(worker.health.answers for worker in workers)
            if url not in self._silences:
                self._silences[url] = _Silence(answers, list(exchanges))
            silence = self._silences[url]
            was_answered = silence.question and silence.question.done()
            if _any_heard(silence.watched) or answers != silence.answers or was_answered:
                self._forget(url)
            else:
                self._go_on(url, silence, workers, questions)

    def _go_on(
        self, url: str, silence: _Silence, workers: Sequence[FleetWorker], questions: asyncio.TaskGroup
    ) -> None:
        silence.checks += 1
        is_down = bool(workers) and all(worker.state == "down" for worker in workers)
        if silence.checks == _ASK_AFTER:
            silence.earlier = set(self.http.exchanges[url])
            silence.question = questions.create_task(
                self._ask_until_answered(url, workers[0] if is_down else None)
            )
        elif silence.checks >= (_END_AFTER_IF_DOWN if is_down else _END_AFTER):
            names = ", ".join(worker.name for worker in workers) or "an engine that has left the fleet"
            log.warning("%s is frozen, so its requests are moved or failed; restart it", names)
            for exchange in list(self.http.exchanges[url]):
                # It cannot have begun what was sent after the question, so another worker may be given that.
                exchange.abort(NoResponse("stalled" if exchange in silence.earlier else "unreachable"))
            self._forget(url)
        elif silence.checks == _AVOID_AFTER and not is_down:
            self.fleet.set_reachable(url, False, self.probes.clock())

    async def _ask_until_answered(self, url: str, down: FleetWorker | None) -> None:
        """Only a token shows that the core runs, but an engine with live events need not be given that work."""
        ask = partial(self.probes.ask_for_a_token, down) if down else partial(self.probes.ask_for_models, url)
        while True:
            if await ask(2 * _END_AFTER * _CHECK_EVERY) != "stalled":
                return
            await asyncio.sleep(_CHECK_EVERY)

    def _forget(self, url: str) -> None:
        if question := self._silences.pop(url).question:
            question.cancel()


def _any_heard(exchanges: Collection[Exchange]) -> bool:
    """Whether any has had more of its body since the last call, or is not being read."""
    heard = [exchange for exchange in exchanges if exchange.was_heard or exchange.is_paused]
    for exchange in heard:
        exchange.was_heard = False
    return bool(heard)
