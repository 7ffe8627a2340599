"""Requests to a worker's OpenAI server, worded as the router would word them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kvbus.base.errors import KvbusError
from kvbus.consumer.answers import WorkerStatus
from kvbus.upstream.engine_http import EngineHttp
from kvbus.upstream.parsing import Bytes
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.responses import is_count
from kvbus.upstream.worker import EngineWorker

COMPLETIONS = "/v1/completions"
TIMEOUT = 120.0  # seconds of silence from an engine
_ORDINARY_TOKENS = range(300, 1000)  # ids that every vocabulary has, and few use for special tokens


def new_tokens(count: int) -> list[int]:
    """A prompt that no cache has."""
    return random.choices(_ORDINARY_TOKENS, k=count)


@dataclass(frozen=True)
class WorkerClient:
    """Sends requests to one worker, with the headers that select its rank. A failure is a KvbusError."""

    http: EngineHttp
    worker: EngineWorker
    status: WorkerStatus

    @classmethod
    def of(cls, name: str, status: WorkerStatus, http: EngineHttp) -> Self:
        worker = EngineWorker(
            name=name,
            url=http.url,
            engine=status.engine,
            model=status.model,
            aliases=status.aliases,
            adapters=status.adapters,
            role=status.role,
            rank=status.rank,
            headers=status.headers,
            hand_off=status.hand_off,
        )
        return cls(http, worker, status)

    def check_url(self) -> None:
        if not self.http.url:
            raise KvbusError("its engine's URL is not known; set `url` or `advertise_url` in its [[worker]]")

    def completion(self, tokens: Sequence[int], max_tokens: int = 1) -> RequestBody:
        fields = {"prompt": list(tokens), "max_tokens": max_tokens, "temperature": 0}
        return RequestBody.from_json(fields, self.worker)

    async def cached_tokens(self, tokens: Sequence[int]) -> int | None:
        """Have the engine serve this prompt, and return the cached tokens that it reports, if it does."""
        self.check_url()
        body = self.completion(tokens)
        answer = await self.http.post_json(
            COMPLETIONS, body.for_worker(self.worker), self.worker.headers, TIMEOUT
        )
        return self.cached_tokens_in(answer, body)

    def cached_tokens_in(self, answer: Bytes, body: RequestBody) -> int | None:
        usage = body.api.usage(b"", answer)
        cached = body.dialect(self.worker.engine).cached_tokens(usage) if usage else None
        return cached if is_count(cached) else None
