"""Posts a call for tokens to a quick engine, and tries the others out where no request has to wait for them."""

import asyncio
import itertools
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

from kvbus.http.client.exchange import NoResponse, Payload
from kvbus.http.client.pool import OutOfSockets
from kvbus.http.errors import RequestError
from kvbus.upstream.client import EngineClient
from kvbus.upstream.tokenizer.delays import Delays
from kvbus.upstream.worker import EngineWorker

Reason: TypeAlias = Literal["no_route", "timeout", "failed", "batch", "unpredictable", "plugin_error"]
"""Why a request has no tokens. "batch" is a request that holds several prompts."""

_MOST_TRIES = 2  # engines that are asked, not counting those that cannot be reached
_NOTICEABLE_DELAY = 0.1  # seconds
_MOST_TRIALS = 2  # at once
_TRIAL_TIMEOUT = 10.0


class NoTokens(Exception):
    """`status` is that of the engine's last answer, and `failure` is why the last engine gave none."""

    def __init__(self, reason: Reason, *, status: int = 0, failure: NoResponse | None = None) -> None:
        self.reason = reason
        self.status = status
        self.failure = failure

    @property
    def is_refusal(self) -> bool:
        """Whether an engine blames the request. They answer 500 when a request breaks their chat template."""
        return self.status in (400, 413, 422, 500)


class Question(NamedTuple):
    path: str
    headers: Mapping[str, str]  # the client's
    body_for: Callable[[EngineWorker], Payload]


class Answer(NamedTuple):
    worker: EngineWorker
    status: int
    body: bytearray


class Asker:
    """Spreads the calls over the engines that are quick."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._delays = Delays()
        self._calls = itertools.count()
        self._trials: set[asyncio.Task[None]] = set()

    def delay(self, worker: EngineWorker) -> float:
        """How many seconds later than usual its engine answers now."""
        return self._delays.delay(worker.url, time.monotonic())

    async def ask(self, workers: Sequence[EngineWorker], question: Question) -> Answer:
        """Ask one of the workers, and another if it fails. Return the last answer, or raise NoTokens."""
        last_answer = last_failure = None
        tries = 0
        first = next(self._calls) % len(workers)
        untried = [*workers[first:], *workers[:first]]
        while untried and tries < _MOST_TRIES:
            untried.remove(worker := self._quickest(untried, question))
            try:
                last_answer = await self._post(worker, question)
                if last_answer.status < 500 and last_answer.status != 429:
                    break
            except NoResponse as failure:
                last_failure = failure.with_traceback(None)
                if isinstance(failure, OutOfSockets):
                    break
                if failure.fault == "unreachable":
                    continue
            tries += 1
        if not last_answer:
            raise NoTokens("failed", failure=last_failure)
        return last_answer

    def try_out(self, trial: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Run a call in the background only for what it teaches, unless too many are running."""

        async def run() -> None:
            with suppress(NoTokens, NoResponse, RequestError, TimeoutError):
                async with asyncio.timeout(_TRIAL_TIMEOUT):
                    await trial()

        if len(self._trials) < _MOST_TRIALS:
            self._trials.add(task := asyncio.create_task(run()))
            task.add_done_callback(self._trials.discard)

    def close(self) -> None:
        for task in self._trials:
            task.cancel()

    def _quickest(self, workers: Sequence[EngineWorker], question: Question) -> EngineWorker:
        """The first worker that is not slow, or else the least slow. One that is passed over may be tried out."""
        quick = next((worker for worker in workers if self.delay(worker) < _NOTICEABLE_DELAY), None)
        chosen = quick or min(workers, key=self.delay)
        first = workers[0]
        if first.url != chosen.url and self._delays.is_worth_another_try(first.url, time.monotonic()):
            body = question.body_for(first)  # the request will have freed its body before the trial runs
            self.try_out(lambda: self._post(first, question._replace(body_for=lambda _: body)))
        return chosen

    async def _post(self, worker: EngineWorker, question: Question) -> Answer:
        headers = self._client.client_headers(worker.url, question.headers)
        body = question.body_for(worker)
        call = self._delays.begin(worker.url, sum(map(len, body)), time.monotonic())
        status = 0
        try:
            status, answer = await self._client.post(worker.url, question.path, headers, body, None)
        finally:
            self._delays.end(call, time.monotonic(), has_tokens=status == 200)
        return Answer(worker, status, answer)
