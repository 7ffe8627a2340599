"""Lists and watches Kubernetes objects. Only this module imports lightkube, which is an extra."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

import httpx2
import msgspec
from lightkube import ApiError, ConfigError, KubeConfig
from lightkube.config import client_adapter

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.fleet.backoff import Backoff, ToldToWait
from kvbus.bridge.fleet.kubernetes_objects import Kind, Object

# A connection that died in silence looks like a quiet one, so the server is asked to end each watch after this
# many seconds, and one that outlasts them is given up. The server sends a bookmark just before it ends one.
_LONGEST_WATCH = 30
_LATE_END = 5.0
_PAGE_SIZE = 200  # objects; each page is decoded on the bridge's event loop


class NoSuchKind(KvbusError):
    """The cluster lacks the kind's CRD."""


class _Refused(Exception):
    """An answer that is an error. A watch that has begun reports one as an event, inside an HTTP 200."""

    def __init__(self, status: Object, retry_after: str = "") -> None:
        self.code = status.get("code")
        self.message = status.get("message")
        self.seconds = _seconds_in(retry_after) or (status.get("details") or {}).get("retryAfterSeconds")


class KubernetesApi:
    """A client for one namespace. Each failure is a KvbusError.

    lightkube gives the login and TLS. Its own watch cannot ask for bookmarks, and never pauses between requests.
    """

    def __init__(self, namespace: str | None) -> None:
        try:
            # As with kubectl, KUBECONFIG counts even inside a Pod. lightkube would prefer the service account.
            path = os.environ.get("KUBECONFIG")
            config = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
            assert config
            self._client = client_adapter.AsyncClient(config, client_adapter.ConnectionParams())
        except Exception as error:  # a parser's message could quote a token
            cause = error if isinstance(error, ConfigError) else type_and_place(error)
            raise KvbusError(
                f"there is no usable login for Kubernetes ({cause}); run in a Pod that has a service account's "
                "token, or set KUBECONFIG to one file"
            ) from None
        self.namespace: str = namespace or config.namespace

    async def aclose(self) -> None:
        await self._client.aclose()

    async def list(self, kind: Kind, selectors: Mapping[str, str], on_item: Callable[[Object], None]) -> str:
        """Give each object to `on_item`. Return the listing's version, from which a watch goes on."""
        query = {**selectors, "limit": str(_PAGE_SIZE)}
        with self._explained(kind):
            while True:
                response = await self._client.get(kind.path(self.namespace), params=query)
                await _check(response)
                page = msgspec.json.decode(response.content)
                for item in page["items"] or ():
                    on_item(item)
                if not (rest := page["metadata"].get("continue")):
                    return str(page["metadata"]["resourceVersion"])
                query["continue"] = rest

    async def watch(
        self, kind: Kind, selectors: Mapping[str, str], version: str, on_event: Callable[[Object, bool], None]
    ) -> None:
        """Give `on_event` each object that changes, and whether it has left the selection.

        It returns once the server no longer has the version ("410 Gone"), and its caller must then list again.
        """
        query = {
            **selectors,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_LONGEST_WATCH),
            "resourceVersion": version,
        }
        backoff = Backoff()
        with self._explained(kind):
            while True:
                started = time.monotonic()
                try:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_LONGEST_WATCH + _LATE_END):
                            await self._watch_once(kind, query, on_event)
                except _Refused as refusal:
                    if refusal.code == 410:
                        return
                    raise
                await asyncio.sleep(backoff.after(time.monotonic() - started))

    async def _watch_once(
        self, kind: Kind, query: dict[str, str], on_event: Callable[[Object, bool], None]
    ) -> None:
        """It keeps the version in `query` up to date."""
        timeout = httpx2.Timeout(self._client.timeout.connect, read=None)
        async with self._client.stream(
            "GET", kind.path(self.namespace), params=query, timeout=timeout
        ) as response:
            await _check(response)
            async for line in response.aiter_lines():
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    raise _Refused(event["object"])
                query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    on_event(event["object"], event["type"] == "DELETED")

    @contextmanager
    def _explained(self, kind: Kind) -> Iterator[None]:
        try:
            yield
        except _Refused as refusal:
            problem = self._problem(refusal, kind)
            if refusal.seconds:
                raise ToldToWait(problem, refusal.seconds) from None
            raise (NoSuchKind if refusal.code == 404 else KvbusError)(problem) from None
        except httpx2.HTTPError as error:
            raise KvbusError(
                f"cannot reach the Kubernetes API server ({str(error) or type(error).__name__}); check that it "
                "is up, and that no NetworkPolicy blocks it"
            ) from None
        except KvbusError:
            raise
        except Exception as error:  # such as an answer that is not JSON, or a login program that fails
            raise KvbusError(
                f"cannot read {kind} ({type_and_place(error)}); check the kubeconfig's server and login"
            ) from None

    def _problem(self, refusal: _Refused, kind: Kind) -> str:
        match refusal.code:
            case 400:
                return f"Kubernetes refuses the selector ({refusal.message}); write it as for `kubectl get pods -l`"
            case 401:
                return "Kubernetes does not accept the login (401); check the token or the kubeconfig"
            case 403:
                return (
                    f"Kubernetes forbids reading {kind} in the namespace {self.namespace} (403); give this "
                    f"account a Role there with the verbs `list` and `watch` on {kind}"
                )
            case 404:
                return f"the cluster has no {kind.version} of {kind} (404); install its CRD, or give `pods` and `port`"
            case _:
                return f"the Kubernetes API server answers {refusal.code} for {kind}; check its health"


async def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        await response.aread()
        status = ApiError(response=response).status.to_dict() | {"code": response.status_code}
        raise _Refused(status, response.headers.get("Retry-After", ""))


def _seconds_in(retry_after: str) -> float:
    """The header has seconds or a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0
