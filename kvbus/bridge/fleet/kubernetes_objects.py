"""The kinds of Kubernetes object that the bridge reads, and what it takes from each. No I/O."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from kvbus.base.errors import KvbusError
from kvbus.bridge.fleet.pods import Pod, Pool
from kvbus.stream.messages import ModelRewrite

Object: TypeAlias = dict[str, Any]  # as the API server's JSON has it


class Kind(NamedTuple):
    plural: str
    group: str = ""
    version: str = "v1"

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def path(self, namespace: str) -> str:
        root = f"apis/{self.group}" if self.group else "api"
        return f"{root}/{self.version}/namespaces/{namespace}/{self.plural}"


def _in_both_groups(plural: str) -> list[Kind]:
    """llm-d has taken these kinds over from the Inference Extension, and a cluster may have either's."""
    return [Kind(plural, group, "v1alpha2") for group in ("llm-d.ai", "inference.networking.x-k8s.io")]


PODS = Kind("pods")
POOLS = Kind("inferencepools", "inference.networking.k8s.io")
REWRITES = "inferencemodelrewrites"
OBJECTIVES = "inferenceobjectives"
# The optional kinds whose objects name a pool in `spec.poolRef`.
ATTACHED = [*_in_both_groups(REWRITES), *_in_both_groups(OBJECTIVES)]


def pod_of(pod: Object) -> Pod:
    metadata = pod["metadata"]
    status = pod.get("status") or {}
    # A Pod that has ended still shows its address, which another Pod may have by now.
    if status.get("phase") in ("Succeeded", "Failed"):
        status = {}
    conditions = status.get("conditions") or ()
    return Pod(
        uid=metadata["uid"],
        name=metadata["name"],
        ip=status.get("podIP") or "",
        ready=any((each["type"], each["status"]) == ("Ready", "True") for each in conditions),
        terminating=metadata.get("deletionTimestamp") is not None,
        labels=metadata.get("labels") or {},
        annotations=metadata.get("annotations") or {},
    )


def pool_of(pool: Object) -> Pool:
    spec = pool.get("spec", {})
    labels = spec.get("selector", {}).get("matchLabels")
    ports = spec.get("targetPorts")
    if not (labels and ports):  # an empty selector would take every Pod of the namespace
        raise KvbusError("the InferencePool lacks `selector.matchLabels` or `targetPorts`; give it both")
    selector = ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
    return Pool(selector, tuple(port["number"] for port in ports))


def is_attached_to(pool: str, item: Object) -> bool:
    reference = (item.get("spec") or {}).get("poolRef") or {}
    is_to_a_pool = reference.get("group", POOLS.group) == POOLS.group
    return is_to_a_pool and reference.get("name") == pool and not item["metadata"].get("deletionTimestamp")


def priorities_of(items: Iterable[Object]) -> dict[str, int]:
    """The priority of each of these InferenceObjectives, by its name."""
    return {item["metadata"]["name"]: item["spec"].get("priority") or 0 for item in items}


def rewrites_of(items: Iterable[Object]) -> tuple[ModelRewrite, ...]:
    """The rules of these InferenceModelRewrites, in their order. One that has no target does nothing."""
    rules = (rule for item in items for rule in item["spec"].get("rules") or ())
    return tuple(rewrite for rule in rules if (rewrite := _rewrite_of(rule)))


def _rewrite_of(rule: Object) -> ModelRewrite | None:
    matches = [match.get("model") or {} for match in rule.get("matches") or ()]
    names = tuple(
        each["value"] for each in matches if each.get("value") and each.get("type", "Exact") == "Exact"
    )
    targets = [each for each in rule.get("targets") or () if each.get("modelRewrite")]
    if not targets or (matches and not names):  # a match that is not understood must not match everything
        return None
    weighted = [(each["modelRewrite"], each["weight"]) for each in targets if (each.get("weight") or 0) > 0]
    return ModelRewrite(names, tuple(weighted or ((each["modelRewrite"], 1) for each in targets)))
