"""Decides which Kubernetes Pods are engines to follow, in which role, and which of them are drained."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbus.base.terms import Role

log = logging.getLogger("kvbus")

_ACTIVE_PORTS = "inference.networking.k8s.io/active-ports"


class Pool(NamedTuple):
    """A label selector, and the ports on which each of its Pods has an engine."""

    selector: str
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Pod:
    """As much of a Pod as the bridge needs. `ip` is empty before it has started and after it has ended."""

    uid: str
    name: str
    ip: str
    ready: bool
    terminating: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)


class PodEngine(NamedTuple):
    """The engine at one port of a Pod."""

    pod: str
    ip: str
    port: int
    position: int  # of the port among the pool's ports
    role: Role | None  # None if the engine is to be asked
    drained: bool


class PodSet:
    """The Pods that the API server last reported for one query.

    A Pod joins when it is first Ready. After that it is only drained while it is terminating or not Ready.
    Removing it would lose what is known of its cache, which an engine never announces again.
    """

    def __init__(self) -> None:
        self._ports: tuple[int, ...] = ()
        self._pods: dict[str, Pod] = {}  # those that have joined, by name
        self._left_out: set[tuple[str, str]] = set()  # the labels and values that have been warned of

    def replace(self, pods: Iterable[Pod], ports: tuple[int, ...]) -> None:
        """Take a whole listing. A Pod that it lacks was deleted while nothing was watching."""
        self._pods = {pod.name: pod for pod in pods if self._counts(pod)}
        self._ports = ports

    def get(self, name: str) -> Pod | None:
        return self._pods.get(name)

    def update(self, pod: Pod, *, deleted: bool = False) -> None:
        if self._counts(pod) and not deleted:
            self._pods[pod.name] = pod
        else:
            self._pods.pop(pod.name, None)

    def engines(self, role_label: str, default_role: Role | None) -> Iterator[PodEngine]:
        for pod in self._pods.values():
            yield from self.engines_in(pod, role_label, default_role)

    def engines_in(self, pod: Pod | None, role_label: str, default_role: Role | None) -> list[PodEngine]:
        """A Pod without the label has the default role. One whose role kvbus cannot route to is left out."""
        if not pod:
            return []
        value = pod.labels.get(role_label)
        role = _role_named(value) if value else default_role
        if value and not role:
            self._warn_of_role(role_label, value, pod)
            return []
        drained = pod.terminating or not pod.ready
        return [
            PodEngine(pod.name, pod.ip, port, position, role, drained)
            for position, port in enumerate(self._ports)
            if _is_active(pod, port)
        ]

    def _warn_of_role(self, label: str, value: str, pod: Pod) -> None:
        if (label, value) not in self._left_out:
            self._left_out.add((label, value))
            log.warning(
                "Pods with the label %s=%s, such as %s, are left out, as that role has neither prefill nor "
                "decode; correct the label, or set `role_label`",
                label,
                value,
                pod.name,
            )

    def _counts(self, pod: Pod) -> bool:
        joined = self._pods.get(pod.name)
        return bool(pod.ip) and (pod.ready or (joined is not None and joined.uid == pod.uid))


def _role_named(value: str) -> Role | None:
    """llm-d joins a Pod's stages with hyphens, as in encode-prefill-decode."""
    stages = set(value.lower().split("-"))
    if stages >= {"prefill", "decode"} or stages & {"both", "aggregated"}:
        return "aggregated"
    return "prefill" if "prefill" in stages else "decode" if "decode" in stages else None


def _is_active(pod: Pod, port: int) -> bool:
    active = pod.annotations.get(_ACTIVE_PORTS)
    return active is None or str(port) in map(str.strip, active.split(","))
