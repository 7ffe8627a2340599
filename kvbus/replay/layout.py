"""Which pools, engines and ranks a fleet starts with."""

from collections import defaultdict
from collections.abc import Sequence

from kvbus.base.errors import KvbusError
from kvbus.replay.spec import Placement
from kvbus.selection import Role
from kvbus.sim.spec import EngineSpec

_DEFAULT_WORKERS = 8


def pool_sizes(
    topology: str | None, workers: int | None, prefill: int | None, decode: int | None
) -> dict[Role, int]:
    """Return the number of workers in each pool, or raise a KvbusError if the settings disagree."""
    split = "prefill_workers" if prefill else "decode_workers" if decode else None
    if topology == "aggregated" and split:
        raise KvbusError(f"`{split}` does not fit the aggregated topology; set `workers` instead")
    if topology != "disaggregated" and not split:
        return {"aggregated": workers or _DEFAULT_WORKERS}
    if workers:
        raise KvbusError(
            "`workers` does not fit the disaggregated topology; "
            "set only `prefill_workers` and `decode_workers`"
        )
    if not (prefill and decode):
        raise KvbusError(f"the disaggregated topology needs `{'decode' if prefill else 'prefill'}_workers`")
    return {"prefill": prefill, "decode": decode}


def arrange(
    sizes: dict[Role, int], engine: EngineSpec, placements: Sequence[Placement]
) -> dict[Role, list[list[int]]]:
    """Return `Spec.pools`. Worker ids are counted through the prefill pool, and then the decode pool."""
    for role, size in sizes.items():
        if size % engine.ranks:
            key = "workers" if role == "aggregated" else f"{role}_workers"
            raise KvbusError(
                f"`{key}` is {size}, which is not a multiple of `engine.ranks`, {engine.ranks}; "
                "a worker is one rank, so count every rank"
            )
    roles = [role for role, size in sizes.items() for _ in range(size)]
    placements = placements or [Placement(n, *divmod(n, engine.ranks)) for n in range(len(roles))]
    if len(placements) != len(roles):
        raise KvbusError(
            f"`layout` has a worker count of {len(placements)}, but the fleet has {len(roles)}; list each once"
        )
    _check_contiguous("worker ids", {placement.id for placement in placements}, len(placements))
    engines: dict[int, dict[int, Placement]] = defaultdict(dict)
    for placement in placements:
        if engines[placement.engine].setdefault(placement.rank, placement) is not placement:
            raise KvbusError(
                f"`layout`: rank {placement.rank} of engine {placement.engine} is repeated; list it once"
            )
    _check_contiguous("engine ids", set(engines), len(engines))
    pools: dict[Role, list[list[int]]] = {role: [] for role in sizes}
    for number, ranks in sorted(engines.items()):
        if len(ranks) != engine.ranks:
            raise KvbusError(
                f"`layout`: engine {number} has a rank count of {len(ranks)}, "
                f"but `engine.ranks` is {engine.ranks}; make them agree"
            )
        _check_contiguous(f"ranks of engine {number}", set(ranks), engine.ranks)
        if len({roles[placement.id] for placement in ranks.values()}) > 1:
            raise KvbusError(f"`layout`: engine {number} is in both pools; give prefill the lowest ids")
        pools[roles[ranks[0].id]].append([ranks[rank].blocks or engine.blocks for rank in sorted(ranks)])
    return pools


def _check_contiguous(what: str, numbers: set[int], count: int) -> None:
    if missing := set(range(count)) - numbers:
        raise KvbusError(
            f"`layout`: the {what} are not contiguous, as {min(missing)} is missing; use 0 to {count - 1}"
        )
