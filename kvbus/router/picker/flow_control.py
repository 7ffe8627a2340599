"""Reads the headers by which llm-d's clients and gateways give a request its share and its priority. No I/O."""

from collections.abc import Iterable, Mapping

from kvbus.router.fleet.fleet import Fleet

# The second of each is its older name.
_FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
_OBJECTIVE_HEADERS = ("x-llm-d-inference-objective", "x-gateway-inference-objective")
_LONGEST_ID = 256


def fairness_id(headers: Mapping[str, str]) -> str | None:
    return _first(headers, _FAIRNESS_HEADERS)[:_LONGEST_ID] or None


def objective_priority(fleet: Fleet, headers: Mapping[str, str]) -> int | None:
    """The priority of the InferenceObjective that the request names.

    Where there are objectives, a request that names none has 0, so that a client cannot go round them.
    """
    pools = [pool for pool in fleet.pools if pool.objectives]
    name = _first(headers, _OBJECTIVE_HEADERS)
    return next((pool.objectives[name] for pool in pools if name in pool.objectives), 0 if pools else None)


def _first(headers: Mapping[str, str], names: Iterable[str]) -> str:
    return next((value for name in names if (value := headers.get(name, "").strip())), "")
