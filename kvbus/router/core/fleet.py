"""The workers that requests may go to, and whether each is healthy. It does no I/O and is given the time.

The index forgets a worker as soon as its bridge goes quiet. The fleet keeps it for longer, because an engine
can still serve requests while its bridge is down.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from kvbus.base.terms import LIVE, State
from kvbus.consumer.follower import KnownWorker
from kvbus.router.core.errors import NotFound, Unavailable
from kvbus.stream.messages import Description

UNHEARD: Final = "unheard"  # the state of a worker that no bridge reports

_REMOVED_AFTER = 5.0  # seconds for which its bridge reports other workers, but not this one
_FORGOTTEN_AFTER = 60.0  # seconds without hearing from its bridge or its engine
_MOST_FAILURES = 3  # in a row, after which an engine is avoided
_AVOIDED_SECONDS = 5.0


@dataclass(eq=False)
class FleetWorker:
    """What the router knows about one worker, apart from its cache and its load."""

    name: str
    description: Description
    state: State
    bridge: str
    alive_at: float  # when its bridge last reported it, or its engine last answered
    left_out_since: float | None = None  # since when its bridge has reported only other workers
    reachable: bool = True
    failures: int = 0  # requests in a row
    avoided_until: float = 0.0
    reports_hits: bool = False  # whether any of its responses has had `cached_tokens`

    @property
    def instance(self) -> str:
        return self.description.instance or self.name

    @property
    def healthy(self) -> bool:
        # Without a URL the router cannot ask the engine, so it has only the state from the bridge.
        return self.reachable if self.description.url else self.state != "down"

    def served_name(self, model: str) -> str:
        """A name by which the engine itself knows the model that a client called `model`."""
        aliases = self.description.aliases
        return model if model in aliases else aliases[0] if aliases else self.description.model


class Fleet:
    """The known workers by name and by model, with their health. `sync` keeps it up to date."""

    def __init__(self) -> None:
        self.workers: dict[str, FleetWorker] = {}
        self.models: dict[str, list[FleetWorker]] = {}  # by a model's name or alias; replaced on any change
        self.adapters: dict[str, str] = {}  # the model of each listed adapter

    def sync(self, known: Mapping[str, KnownWorker], now: float, running: Iterable[str] = ()) -> list[str]:
        """Take in the workers that the bridges report now, and return the names of those now forgotten.

        `running` names bridges that are known to run even if they report no worker.
        """
        changed = False
        for name, (description, state, bridge) in known.items():
            worker = self.workers.get(name)
            before = worker and worker.description
            changed = changed or (before is not description and before != description)
            if not worker:
                worker = self.workers[name] = FleetWorker(name, description, state, bridge, now)
            elif description.url != worker.description.url or (state == LIVE and worker.state != LIVE):
                worker.reachable, worker.failures, worker.avoided_until = True, 0, 0.0
            worker.description, worker.state, worker.bridge = description, state, bridge
            worker.alive_at, worker.left_out_since = now, None

        bridges = {*running, *(each.bridge for each in known.values())}
        forgotten = []
        for name in self.workers.keys() - known.keys():
            worker = self.workers[name]
            worker.state = UNHEARD
            if worker.bridge not in bridges:
                worker.left_out_since = None
            elif worker.left_out_since is None:
                worker.left_out_since = now
            removed = worker.left_out_since is not None and now - worker.left_out_since > _REMOVED_AFTER
            if removed or now - worker.alive_at > _FORGOTTEN_AFTER:
                forgotten.append(self.workers.pop(name).name)
        if changed or forgotten:
            self._list_models()
        return forgotten

    def serving(self, model: str) -> Sequence[FleetWorker]:
        """The workers of a model, by its name or an alias. There is at least one."""
        if workers := self.models.get(model):
            return workers
        if not self.workers:
            raise Unavailable("no worker is known; check the bridge and the bus address")
        known = ", ".join(sorted(self.models)[:50])
        raise NotFound(f"no worker serves the model {model!r:.200}; the models are: {known}")

    def named(self, name: str) -> list[FleetWorker]:
        """The worker of this name, or every rank of the instance of this name."""
        workers = [worker for worker in self.workers.values() if name in (worker.name, worker.instance)]
        if not workers:
            raise NotFound(f"there is no worker or instance {name!r:.200}; GET /workers lists them")
        return workers

    def split(self, name: str) -> tuple[str, str | None]:
        """The model and adapter in a client's `model`, which is a model, an adapter, or MODEL:ADAPTER."""
        if name in self.models:
            return name, None
        if name in self.adapters:
            return self.adapters[name], name
        model = max((each for each in self.models if name.startswith(f"{each}:")), key=len, default=None)
        return (model, name[len(model) + 1 :] or None) if model else (name, None)

    def urls_to_check(self, now: float) -> set[str]:
        """The engines that need a health check. One whose events are live and that answers needs none."""
        return {
            url
            for worker in self.workers.values()
            if (url := worker.description.url)
            and (worker.state != LIVE or not worker.reachable)
            and now >= worker.avoided_until
        }

    def set_reachable(self, url: str, reachable: bool, now: float) -> None:
        """Record the result of a health check, or of an attempt to connect, for every rank of an engine."""
        for worker in self.workers.values():
            if worker.description.url == url:
                worker.reachable = reachable and now >= worker.avoided_until
                if reachable:
                    worker.alive_at = now

    def record_failure(self, worker: FleetWorker, now: float) -> None:
        """Count a failed request. An engine that fails at once has no load, so it would attract them all."""
        worker.failures += 1
        if worker.failures >= _MOST_FAILURES:
            worker.reachable, worker.avoided_until = False, now + _AVOIDED_SECONDS

    def _list_models(self) -> None:
        by_model: dict[str, list[FleetWorker]] = {}
        models_by_name: dict[str, dict[str, None]] = {}  # two models may share an alias
        self.adapters = {}
        for _, worker in sorted(self.workers.items()):
            description = worker.description
            by_model.setdefault(description.model, []).append(worker)
            for name in (description.model, *description.aliases):
                models_by_name.setdefault(name, {})[description.model] = None
            for adapter in description.adapters:
                self.adapters.setdefault(adapter, description.model)
        self.models = {
            name: [worker for model in models for worker in by_model[model]]
            for name, models in models_by_name.items()
        }
