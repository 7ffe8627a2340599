"""Lists and watches Pods and InferencePools. Only this module imports lightkube, which is an extra."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources import core_v1

from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.fleet.pods import Pod, Pool

# A connection that died in silence looks like a quiet one, so each watch is renewed after this many seconds.
_LONGEST_WATCH = 30.0
_PAGE_SIZE = 200  # Pods; each page is decoded on the bridge's event loop

_POOL_GROUP = "inference.networking.k8s.io"
_InferencePool = create_namespaced_resource(_POOL_GROUP, "v1", "InferencePool", "inferencepools")


class KubernetesApi:
    """A client for one namespace. Each failure is a KvbusError.

    A listing comes with a version, from which a watch goes on. A watch returns once the server no longer has
    that version ("410 Gone"), and its caller must then list again.
    """

    def __init__(self, namespace: str | None) -> None:
        try:
            # As with kubectl, KUBECONFIG counts even inside a Pod. lightkube would prefer the service account.
            path = os.environ.get("KUBECONFIG")
            config = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
            self._client = AsyncClient(config, namespace)
        except Exception as error:  # a parser's message could quote a token
            cause = error if isinstance(error, ConfigError) else type_and_place(error)
            raise KvbusError(
                f"there is no usable login for Kubernetes ({cause}); run in a Pod that has a service account's "
                "token, or set KUBECONFIG to one file"
            ) from None
        self.namespace: str = self._client.namespace

    async def aclose(self) -> None:
        await self._client.close()

    async def list_pods(self, selector: str) -> tuple[list[Pod], str]:
        with self._explained("pods"):
            listing = self._client.list(core_v1.Pod, labels=_verbatim(selector), chunk_size=_PAGE_SIZE)
            return [_pod_of(each) async for each in listing], listing.resourceVersion

    async def watch_pods(self, selector: str, version: str, on_event: Callable[[Pod, bool], None]) -> None:
        """`on_event` is given each Pod that changes, and whether it has left the selection."""
        with self._explained("pods"):
            await self._watch(
                core_v1.Pod,
                version,
                lambda pod, gone: on_event(_pod_of(pod), gone),
                labels=_verbatim(selector),
            )

    async def find_pool(self, name: str) -> tuple[Pool | None, str]:
        with self._explained(f"inferencepools.{_POOL_GROUP}"):
            listing = self._client.list(_InferencePool, fields={"metadata.name": name})
            pools = [_pool_of(each) async for each in listing]
            return next(iter(pools), None), listing.resourceVersion

    async def watch_pool(self, name: str, version: str, on_event: Callable[[Pool | None], None]) -> None:
        """`on_event` is given the pool whenever it changes, or None when it is deleted."""
        with self._explained(f"inferencepools.{_POOL_GROUP}"):
            await self._watch(
                _InferencePool,
                version,
                lambda pool, gone: on_event(None if gone else _pool_of(pool)),
                fields={"metadata.name": name},
            )

    async def _watch(
        self, kind: Any, version: str, on_event: Callable[[Any, bool], None], **selectors: Any
    ) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_WATCH):
                        async for event, item in self._client.watch(
                            kind, resource_version=version, **selectors
                        ):
                            version = item.metadata.resourceVersion
                            on_event(item, event == "DELETED")
        except httpx2.HTTPStatusError as error:
            if _status_of(error) != 410:
                raise

    @contextmanager
    def _explained(self, resource: str) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPStatusError as error:
            raise KvbusError(self._refusal(error, resource)) from None
        except httpx2.HTTPError as error:
            raise KvbusError(
                f"cannot reach the Kubernetes API server ({str(error) or type(error).__name__}); check that it "
                "is up, and that no NetworkPolicy blocks it"
            ) from None
        except KvbusError:
            raise
        except Exception as error:  # such as an answer that is not JSON, or a login program that fails
            raise KvbusError(
                f"cannot read {resource} ({type_and_place(error)}); check the kubeconfig's server and login"
            ) from None

    def _refusal(self, error: httpx2.HTTPStatusError, resource: str) -> str:
        match status := _status_of(error):
            case 400:
                return f"Kubernetes refuses the selector ({error}); write it as for `kubectl get pods -l`"
            case 401:
                return "Kubernetes does not accept the login (401); check the token or the kubeconfig"
            case 403:
                return (
                    f"Kubernetes forbids reading {resource} in the namespace {self.namespace} (403); give this "
                    f"account a Role there with the verbs `list` and `watch` on {resource}"
                )
            case 404:
                return (
                    f"the cluster has no v1 of {resource} (404); install its CRD, or give `pods` and `port`"
                )
            case _:
                return f"the Kubernetes API server answers {status} for {resource}; check its health"


def _status_of(error: httpx2.HTTPStatusError) -> int | None:
    """A watch that has begun reports its error as an event, inside an HTTP 200."""
    return error.status.code if isinstance(error, ApiError) else error.response.status_code


def _verbatim(selector: str) -> dict[str, Any]:
    """lightkube sends a key with no value as it is, so the server parses the selector as it does kubectl's."""
    return {selector: None}


def _pod_of(pod: Any) -> Pod:
    metadata, status = pod.metadata, pod.status
    # A Pod that has ended still shows its address, which another Pod may have by now.
    running = status and status.phase not in ("Succeeded", "Failed")
    conditions = status.conditions if running else ()
    return Pod(
        uid=metadata.uid,
        name=metadata.name,
        ip=(running and status.podIP) or "",
        ready=any((each.type, each.status) == ("Ready", "True") for each in conditions or ()),
        terminating=metadata.deletionTimestamp is not None,
        labels=metadata.labels or {},
        annotations=metadata.annotations or {},
    )


def _pool_of(pool: Any) -> Pool:
    spec = pool.get("spec", {})
    labels, ports = spec.get("selector", {}).get("matchLabels"), spec.get("targetPorts")
    if not (labels and ports):  # an empty selector would take every Pod of the namespace
        raise KvbusError("the InferencePool lacks `selector.matchLabels` or `targetPorts`; give it both")
    selector = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    return Pool(selector, tuple(port["number"] for port in ports))
