"""Requests to a worker's OpenAI server, in its plugin's dialect."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.consumer.answers import WorkerStatus
from kvbus.net.access import tls_context
from kvbus.net.addresses import without_login
from kvbus.plugin import Body, Dialect
from kvbus.plugin.registry import installed

COMPLETIONS = "/v1/completions"
_TIMEOUT = aiohttp.ClientTimeout(total=120, sock_connect=4)
_ORDINARY_TOKENS = range(300, 1000)  # ids that every vocabulary has, and few use for special tokens


def new_tokens(count: int) -> list[int]:
    """A prompt that no cache has."""
    return random.choices(_ORDINARY_TOKENS, k=count)


@dataclass(frozen=True)
class WorkerClient:
    """Sends requests to one worker, with the headers that select its rank. A failure is a KvbusError."""

    session: aiohttp.ClientSession
    status: WorkerStatus
    url: str | None
    api_key: str = field(default="", repr=False)
    ca_file: str | None = None
    server_name: str | None = None  # the name on its certificate, if `url` has an IP address in its place

    @property
    def dialect(self) -> Dialect:
        engine = installed().added.get(self.status.engine)
        return engine.dialect if engine else Dialect()

    @property
    def _model(self) -> str:
        return next(iter(self.status.aliases), self.status.model)

    async def cached_tokens(self, tokens: Sequence[int]) -> int | None:
        """Have the engine serve this prompt, and return the cached tokens that it reports, if it does."""
        return self.cached_tokens_in(await self.post(COMPLETIONS, self.completion(tokens)))

    def completion(self, tokens: Sequence[int], max_tokens: int = 1) -> Body:
        return self._body_for_worker({"prompt": tokens, "max_tokens": max_tokens, "temperature": 0})

    def cached_tokens_in(self, answer: Any) -> int | None:
        try:
            cached = self.dialect.cached_tokens(answer["usage"])
        except (LookupError, TypeError, AttributeError):
            return None
        return cached if type(cached) is int else None

    async def tokenize(self, body: Body) -> list[int]:
        try:
            if not (asked := self.dialect.tokenize(self._body_for_worker(body))):
                raise KvbusError(f"{self.status.engine} cannot tokenize this request; give --tokens alone")
            tokens = list(self.dialect.tokens(await self.post(*asked)))
            if all(type(token) is int and 0 <= token < 2**32 for token in tokens):
                return tokens
            place = ""
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            place = f" ({type_and_place(error)})"
        raise KvbusError(
            f"the engine gives no token ids for this request{place}; check it, or give --tokens alone"
        )

    def _body_for_worker(self, body: Body) -> Body:
        return {**body, **(self.dialect.spell(body, self._model, None, self.status.adapters) or {})}

    async def post(self, path: str, body: Body, headers: Mapping[str, str] | None = None) -> Any:
        if not self.url:
            raise KvbusError("its engine's URL is not known; set `url` or `advertise_url` in its [[worker]]")
        shown = without_login(self.url) + path
        key = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            async with self.session.post(
                self.url + path,
                json=body,
                headers={**self.status.headers, **key, **(headers or {})},
                ssl=tls_context(self.ca_file) or True,
                server_hostname=self.server_name if self.url.startswith("https") else None,
                allow_redirects=False,
                timeout=_TIMEOUT,
            ) as response:
                if response.status == 200:
                    return await response.json(content_type=None)
                remedy = "set KVBUS_API_KEY" if response.status in (401, 403) else "see the engine's log"
                raise KvbusError(f"{shown} answers with status {response.status}; {remedy}")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise KvbusError(
                f"{shown} gives no answer ({type(error).__name__}); check that it can be reached from here"
            ) from None
