"""One engine's HTTP server as plugins, the bridge and the doctor use it. Every failure is a KvbusError."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.http.client.exchange import NoResponse, Payload
from kvbus.http.client.pool import HttpClient
from kvbus.net.addresses import without_login
from kvbus.upstream.client import EngineClient, read_whole

TIMEOUT = 4.0  # seconds for a connection, and the longest silence within an answer
_LONGEST_GET = 60.0
_NO_ROUTE = (404, 405)


def open_http_client() -> closing[HttpClient]:
    """A client to share among engines. It has keepalive, because a poll has no time limit."""
    return closing(HttpClient(connect_timeout=TIMEOUT, keepalive=True))


class EngineHttp:
    """The `kvbus.plugin.Http` that a plugin is given: a missing route is None."""

    def __init__(self, client: EngineClient, url: str) -> None:
        self.client = client
        self.url = url

    async def text(self, path: str) -> str | None:
        body = await self._get(path)
        return None if body is None else body.decode(errors="replace")

    async def json(self, path: str) -> Any:
        body = await self._get(path)
        try:
            return None if body is None else msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise KvbusError(f"{without_login(self.url)}{path} does not give JSON; check the URL") from None

    async def post(self, url: str, on_answer: Callable[[], None] | None = None) -> bytes:
        """POST to a full URL, with no retry and no time limit: the engine will not resend a poll's events.

        `on_answer` is called when the answer begins, before its body has arrived.
        """
        parts = urlsplit(url)
        origin = f"{parts.scheme}://{parts.netloc}"
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        with explaining_failure(url):
            exchange = await self.client.send(origin, "POST", target, self.client.own_headers(url), (), None)
            if on_answer and exchange.status == 200:
                on_answer()
            status, body = await read_whole(exchange)
        self.check_status(url, status)
        return bytes(body)

    async def post_json(
        self, path: str, body: Payload, headers: Mapping[str, str], timeout: float
    ) -> bytearray:
        """POST a request that is harmless to repeat, and return the body of the answer."""
        sent = self.client.client_headers(self.url, headers)
        with explaining_failure(self.url + path):
            status, answer = await self.client.post(self.url, path, sent, body, timeout)
        self.check_status(self.url + path, status)
        return answer

    def check_status(self, url: str, status: int) -> None:
        """Raise a KvbusError unless the status of the response from this URL is 200."""
        shown = without_login(url)
        if status in (401, 403):
            cause = "refuses the API key" if self.client.key_of(url).value else "wants an API key"
            raise KvbusError(f"{shown} {cause}; give the engine's key in `api_key_file` or KVBUS_API_KEY")
        if status in _NO_ROUTE:
            raise KvbusError(f"{shown} does not exist; check the URL and the engine")
        if status != 200:
            raise KvbusError(f"{shown} answers with status {status}; it may still be loading, so see its log")

    async def _get(self, path: str) -> bytearray | None:
        with explaining_failure(self.url + path):
            async with asyncio.timeout(_LONGEST_GET):
                status, body = await self.client.get(
                    self.url, path, self.client.own_headers(self.url), TIMEOUT
                )
        if status in _NO_ROUTE:
            return None
        self.check_status(self.url + path, status)
        return body


@contextmanager
def explaining_failure(url: str) -> Iterator[None]:
    """Turn the lack of a response from this URL into a KvbusError with the cause and the remedy."""
    try:
        yield
    except NoResponse as failure:
        raise explain(url, failure) from None
    except TimeoutError:
        raise explain(url, NoResponse("stalled", cause="it takes too long")) from None


def explain(url: str, failure: NoResponse) -> KvbusError:
    if failure.advice:
        return KvbusError(f"cannot use {without_login(url)}: {failure.advice}")
    return KvbusError(
        f"cannot reach {without_login(url)} ({failure.cause}); check that the engine runs there"
    )
