"""Works out what a bridge publishes of its pools. No I/O."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kvbus.bridge.engines.instance import Instance
from kvbus.stream.messages import Pool


class PoolModels:
    """Remembers the models of each pool's engines, so that routers know them while the pool has no engine."""

    def __init__(self) -> None:
        self._last_served: dict[str, dict[str, str]] = {}

    def added_to(self, pools: Sequence[Pool], instances: Iterable[Instance]) -> list[Pool]:
        served: dict[str, dict[str, str]] = {}
        for instance in instances:
            if profile := instance.profile:
                names = dict.fromkeys((profile.model, *profile.aliases, *profile.adapters), profile.model)
                served.setdefault(instance.config.pool_name, {}).update(names)
        known = self._last_served | served
        self._last_served = {pool.name: known.get(pool.name, {}) for pool in pools}
        return [replace(pool, models=pool.models | self._last_served[pool.name]) for pool in pools]
