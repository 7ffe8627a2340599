"""The front end for a Python program that forwards its requests itself. See docs/python-router.md."""

import asyncio
import weakref
from collections.abc import Awaitable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec
from multidict import CIMultiDict

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.consumer.index import open_index
from kvbus.net.access import Access
from kvbus.router.core import lease as core
from kvbus.router.core import local_tokenizer
from kvbus.router.core.errors import RouterError
from kvbus.router.core.outcomes import Outcome, outcome_of
from kvbus.router.core.router import CoreSettings, RouterCore
from kvbus.router.core.tokenizing import TokenizerSettings
from kvbus.router.server.headers import for_engine
from kvbus.router.server.refusals import status_of
from kvbus.selection import Selector


class Refused(KvbusError):
    """The router gives this request no worker. The message has the cause and the remedy, and may go to a client.

    Attributes:
        status: The HTTP status with which `kvbus router` would answer.
    """

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Lease:
    """A request's worker, and the booking of its load there. Use it in a `with` block, or call `end`.

    Attributes:
        worker: The worker's name.
        url: Its engine's root URL. Post `body` with `headers` to this plus the request's path.
        headers: The client's headers, with any that select the worker's rank.
        body: The request's body, with the model and adapter as this engine names them.
        predicted_tokens: The cache hit that is expected, or None if the prompt could not be tokenized.
        prefill_url: With `sidecars`, the URL of any prefill worker that is booked with this decode worker.
    """

    def __init__(self, held: core.Lease) -> None:
        self.worker, self.url, self.predicted_tokens = held.worker, held.url, held.predicted_tokens
        self.headers: Mapping[str, str] = held.headers
        self.body = b"".join(held.body)
        self.prefill_url = held.prefill.url if held.prefill else None
        self._held, self._was_retried = held, False
        self._outcome: Outcome = "abandoned"
        self._if_dropped = weakref.finalize(self, _end_soon, asyncio.get_running_loop(), held)

    def responded(self, status: int = 200) -> None:
        """Say that the engine has answered with this HTTP `status`. Below 400, it is taken to cache the prompt."""
        self._outcome = outcome_of(status)
        if status < 400:
            self._held.accept(streamed=self._held.is_streamed)

    def received(self, chunk: bytes) -> None:
        """Pass on a `chunk` of the response's body. The first one ends the prefill that is booked."""
        self._held.received(chunk)

    def end(self) -> None:
        """End the booking. Only the first call counts."""
        self._if_dropped.detach()
        self._held.end(self._outcome)

    async def retry(self, *, unreachable: bool = False) -> "Lease":
        """End this lease, and return one on another worker, after a refusal that `responded` has been told of.

        Args:
            unreachable: Say instead that no connection could be made. The worker is avoided until it answers.

        Raises:
            Refused: The request may have run, or no other worker could do better.
        """
        if self._was_retried:
            raise RuntimeError("this lease has been retried already; retry the one that that gave")
        self._was_retried = True
        if unreachable:
            self._outcome = "unreachable"
        self.end()
        return await _leased(self._held.retry())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Router:
    """Tokenizes a request, chooses its worker and books its load, as `kvbus router` does.

    Use it in `async with`, on one event loop.

    Args:
        address: The bus to follow, or several, as for `connect`.
        secret: As for `connect`.
        access: As for `connect`.
        selector: Has the policy and the settings. The default is `kvbus.selection.Selector()`.
        api_key: The engines' key. If given, it replaces the client's in a lease's headers.
        tokenizers: Hugging Face tokenizers, as NAME or MODEL=NAME, for when an engine cannot tokenize.
        tokenize_timeout: The seconds after which a request is routed by load only.
        sidecars: Whether decode workers have a sidecar that runs a hand-off, if it is given `Lease.prefill_url`.
            Otherwise a request goes only to a worker that can serve it alone.

    Attributes:
        index: The `Index` that it routes by.
    """

    def __init__(
        self,
        address: str | Iterable[str] = bus.DEFAULT_ADDRESS,
        *,
        secret: bytes | str = b"",
        access: Access | None = None,
        selector: Selector | None = None,
        api_key: str = "",
        tokenizers: str | Iterable[str] = (),
        tokenize_timeout: float = 2.0,
        sidecars: bool = False,
    ) -> None:
        if not tokenize_timeout > 0:
            raise ValueError("tokenize_timeout is in seconds, and must be positive")
        local = local_tokenizer.load([tokenizers] if isinstance(tokenizers, str) else tokenizers)
        settings = CoreSettings(
            selector=selector or Selector(),
            tokenizer=TokenizerSettings(tokenize_timeout, local),
            secret=secret.encode() if isinstance(secret, str) else secret,
            read_engine_key=lambda: api_key,
            checks_client_keys=bool(api_key),
            splits_requests=sidecars,
        )
        self.index, follower = open_index(address, secret=secret, access=access)
        self._core, self._replaces_keys = RouterCore(self.index, follower, settings), bool(api_key)
        self._running: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._running:
            raise RuntimeError("a Router can be entered only once; make a new one")
        # A task of its own lets a web framework start and stop the router from different tasks.
        self._running = asyncio.create_task(self._run())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])
        await self.index.__aexit__()

    async def lease(
        self,
        path: str,
        body: bytes | str | Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        *,
        among: str | Collection[str] | None = None,
    ) -> Lease:
        """Choose a worker for a request, and book its load there until the lease ends.

        Args:
            path: The request's path, such as "/v1/chat/completions".
            body: Its body, as bytes, as text or as a JSON object.
            headers: The client's headers. They also go to the engine that tokenizes the prompt.
            among: The root URLs of the engines that may be chosen, or None for all.

        Raises:
            Refused: The request is wrong, or no worker can take it.
        """
        if not self._running or self._running.done():
            raise RuntimeError("the Router is not running; use it in `async with`")
        given = CIMultiDict(headers or {})
        given.setdefault("Content-Type", "application/json")
        try:
            if isinstance(body, Mapping):
                body, given["Content-Type"] = msgspec.json.encode(body), "application/json"
            elif isinstance(body, str):
                body = body.encode()
        except (TypeError, UnicodeError) as error:
            cause = f"the body cannot be written as JSON ({type(error).__name__})"
            raise Refused(f"{cause}; give only plain values and valid text", 400) from None
        among = [among] if isinstance(among, str) else among
        passed = for_engine(given, "1.1", without_keys=self._replaces_keys)
        urls = None if among is None else {url.rstrip("/").removesuffix("/v1") for url in among}
        if not self._core.fleet.workers:  # the index may have become ready since the fleet last looked
            self._core.current_fleet()
        allowed = None if urls is None else lambda worker: worker.url in urls
        return await _leased(self._core.lease(path, passed, body, allowed=allowed))

    async def _run(self) -> None:
        async with self._core:
            await asyncio.Event().wait()


async def _leased(leasing: Awaitable[core.Lease]) -> Lease:
    try:
        return Lease(await leasing)
    except RouterError as error:
        raise Refused(str(error), status_of(error)) from None


def _end_soon(loop: asyncio.AbstractEventLoop, held: core.Lease) -> None:
    """A booking never expires, so a forgotten one would weigh on its worker for good. Any thread may collect it."""
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(held.end, "abandoned")
