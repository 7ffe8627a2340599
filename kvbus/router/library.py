"""The front end for a Python program that forwards its requests itself. See docs/guides/library.md."""

import asyncio
import math
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import msgspec
from multidict import CIMultiDict

from kvbus import bus
from kvbus.base.errors import KvbusError
from kvbus.consumer.index import connect
from kvbus.http.errors import RequestError, UnreadableRequest
from kvbus.net.access import Access
from kvbus.router.aliases import Aliases
from kvbus.router.context import Allowance, RequestContext
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.router.director import Director
from kvbus.router.frontend.headers import for_engine, give_id
from kvbus.router.frontend.refusals import CLIENT_LEFT
from kvbus.router.lease import Lease as HeldLease
from kvbus.router.observers.access_log import AccessLog
from kvbus.router.observers.trace_file import TraceFile
from kvbus.selection import Selector
from kvbus.upstream.responses import Outcome, outcome_of
from kvbus.upstream.tokenizer import local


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

    def __init__(self, held: HeldLease, director: Director) -> None:
        self.worker = held.worker.name
        self.url = held.worker.url
        self.headers: Mapping[str, str] = held.headers
        self.body = b"".join(held.body)
        self.predicted_tokens = held.predicted_tokens
        self.prefill_url = held.prefill.worker.url if held.prefill else None
        self._held = held
        self._director = director
        self._is_streamed = held.request.body.is_streamed
        self._status = 0
        self._was_retried = False
        self._if_dropped = weakref.finalize(self, _end_soon, asyncio.get_running_loop(), held, director)

    def responded(self, status: int = 200) -> None:
        """Say that the engine has answered with this HTTP `status`. Below 400, it is taken to cache the prompt."""
        self._status = status
        if status < 400:
            self._held.accept(streamed=self._is_streamed)

    def received(self, chunk: bytes) -> None:
        """Pass on a `chunk` of the response's body. The first one ends the prefill that is booked."""
        self._held.received(chunk)

    async def relay(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """Give the response's `chunks` to `received`, and yield what to send the client. Call `responded` first."""
        usage_filter = self._held.usage_filter
        async for chunk in chunks:
            self.received(chunk)
            if passed := usage_filter.feed(chunk) if usage_filter else chunk:
                yield passed
        if usage_filter and (held := usage_filter.flush()):
            yield held

    def end(self) -> None:
        """End the booking. Only the first call counts."""
        if self._if_dropped.detach():
            _end(self._held, self._director, _outcome(self._status), self._status)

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
        if self._held.is_accepted:
            self.end()
            raise Refused("an engine has accepted this request, so it cannot be sent again", 503)
        if not self._if_dropped.detach():
            self._held.request.start_new_record()
        self._held.end("unreachable" if unreachable else _outcome(self._status))
        return await _leased(
            self._director.retry(self._held), self._held.request, self._director, self._status
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and self._held.is_accepted:  # the response may have been cut short
            self._held.end("abandoned")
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
        tokenize_timeout: The seconds after which a request is routed without its tokens.
        sidecars: Whether decode workers have a sidecar that runs a hand-off, if it is given `Lease.prefill_url`.
            Otherwise a request goes only to a worker that can serve it alone.
        client_hints: Whether clients' engine hints, such as `kv_transfer_params`, reach aggregated workers.
        aliases: More names for models, each as NAME or NAME=MODEL, as in `--alias`.
        access_log: A file that gets a line of JSON for each request, or "-" for standard output.
        trace: A file to which each request's hashes are appended, for `kvbus replay`.

    Attributes:
        index: The `Index` that it routes by.
        metrics: A `prometheus_client.CollectorRegistry` with the metrics of `kvbus router`.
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
        client_hints: bool = False,
        aliases: Sequence[str] = (),
        access_log: str | PathLike[str] | None = None,
        trace: str | PathLike[str] | None = None,
    ) -> None:
        if not tokenize_timeout > 0:
            raise ValueError("tokenize_timeout is in seconds, and must be positive")
        settings = CoreSettings(
            selector=selector or Selector(),
            tokenize_timeout=tokenize_timeout,
            local_tokenizers=local.load([tokenizers] if isinstance(tokenizers, str) else tokenizers),
            secret=secret.encode() if isinstance(secret, str) else secret,
            read_engine_key=lambda: api_key,
            checks_client_keys=bool(api_key),
            splits_requests=sidecars,
            keeps_hints=client_hints,
            aliases=Aliases([aliases] if isinstance(aliases, str) else aliases),
            trace=TraceFile(Path(trace)) if trace else None,
            access_log=AccessLog(fspath(access_log)) if access_log else None,
        )
        self.index = connect(address, secret=secret, access=access)
        self._core = RouterCore(self.index, settings)
        self.metrics = self._core.metrics.registry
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
        tenant: str | None = None,
        weight: float = 1.0,
        priority: float | None = None,
        relayed: bool = False,
    ) -> Lease:
        """Choose a worker for a request, and book its load there until the lease ends.

        Args:
            path: The request's path, such as "/v1/chat/completions".
            body: Its body, as bytes, as text or as a JSON object.
            headers: The client's headers. They also go to the engine that tokenizes the prompt.
            among: The root URLs of the engines that may be chosen, or None for all.
            tenant: The name of the client's tenant. Its requests get a cache salt of their own.
            weight: The tenant's share of the workers while requests wait, relative to other tenants'.
            priority: Replaces any that the request gives. 0 is usual, and higher goes first.
            relayed: Whether the response will go through `Lease.relay`. The engine is then asked for a stream's
                usage even if the client has not asked, and `relay` takes that out again.

        Raises:
            Refused: The request is wrong, or no worker can take it.
        """
        if not self._running or self._running.done():
            raise RuntimeError("the Router is not running; use it in `async with`")
        if not (0 < weight < math.inf and math.isfinite(priority or 0)):
            raise ValueError("weight must be a positive number, and priority a number or None")
        core = self._core
        given = CIMultiDict(headers or {})
        request_id = give_id(given) if core.settings.access_log else ""
        if isinstance(body, Mapping) or "Content-Type" not in given:
            given["Content-Type"] = "application/json"
        request = RequestContext(
            route=path if path in core.paths else "other",  # a metric's label must not be a client's text
            id=request_id,
            tenant=tenant,
            allowance=Allowance(weight),
            assigned_priority=priority,
            filters_response=relayed,
            headers=for_engine(given, "1.1", without_keys=core.settings.checks_client_keys),
        )
        if among is not None:
            urls = {
                url.rstrip("/").removesuffix("/v1") for url in ([among] if isinstance(among, str) else among)
            }
            request.allows = lambda worker: worker.url in urls
        return await _leased(self._route(request, body), request, core.director)

    async def _route(self, request: RequestContext, body: bytes | str | Mapping[str, Any]) -> HeldLease:
        core = self._core
        request.raw_body = _encode(body)
        if not core.fleet.workers:  # the index may have become ready since the fleet last looked
            core.tracker.sync()
        return await core.director.route(request)

    async def _run(self) -> None:
        async with self._core:
            await asyncio.Event().wait()


def _encode(body: bytes | str | Mapping[str, Any]) -> bytes:
    try:
        if isinstance(body, Mapping):
            return msgspec.json.encode(body)
        return body.encode() if isinstance(body, str) else body
    except (TypeError, UnicodeError) as error:
        cause = f"the body cannot be written as JSON ({type(error).__name__})"
        raise UnreadableRequest(f"{cause}; give only plain values and valid text") from None


async def _leased(
    leasing: Awaitable[HeldLease], request: RequestContext, director: Director, refusal: int = 0
) -> Lease:
    """If there is no lease, the request has ended. `refusal` is any engine's status, which its client then gets."""
    try:
        return Lease(await leasing, director)
    except RequestError as error:
        director.finish(request, refusal or error.status)
        raise Refused(str(error), error.status) from None
    except asyncio.CancelledError:
        director.finish(request, CLIENT_LEFT)
        raise


def _outcome(status: int) -> Outcome:
    return outcome_of(status) if status else "abandoned"


def _end(held: HeldLease, director: Director, outcome: Outcome, status: int) -> None:
    held.end(outcome)
    director.finish(held.request, status or CLIENT_LEFT)


def _end_soon(loop: asyncio.AbstractEventLoop, held: HeldLease, director: Director) -> None:
    """A booking never expires, so a forgotten one would weigh on its worker for good. Any thread may collect it."""
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(_end, held, director, "abandoned", 200 if held.is_accepted else 0)
