"""The workers that requests may go to, and whether each is healthy. It does no I/O and is given the time.

The index forgets a worker as soon as its bridge goes quiet. The fleet keeps it for longer, because an engine
can still serve requests while its bridge is down.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from kvbus.base.terms import LIVE, EngineLoad, State
from kvbus.consumer.follower import KnownWorker
from kvbus.router.core.errors import NotFound, Unavailable
from kvbus.router.core.hit_check import HitReports
from kvbus.stream.messages import Description

UNHEARD: Final = "unheard"  # the state of a worker that no bridge reports

_REMOVED_AFTER = 5.0  # seconds for which its bridge reports other workers, but not this one
_FORGOTTEN_AFTER = 60.0  # seconds without hearing from its bridge or its engine
_MOST_FAILURES = 3  # in a row, after which a worker rests
_REST_SECONDS = 5.0  # before each probe of a resting worker
_BUSY_SECONDS = 1.0  # for which a worker that has refused a request as too busy comes last
_OUT_OF_TOUCH = (UNHEARD, "connecting", "down")  # states after which the engine may be another process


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
    probe_at: float | None = None  # set while it rests: when the router will next try a request of its own
    busy_until: float = 0.0
    no_render_until: dict[str, float] = field(default_factory=dict)  # by path, once its engine has been asked
    hit_reports: HitReports = field(default_factory=HitReports)
    counters: Mapping[str, int] = field(default_factory=dict)
    load: tuple[EngineLoad, float] | None = None  # the engine's report, and when it was true
    # These two start as the description has them, and follow what the router learns from the engine.
    adapters: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.adapters, self.headers = self.description.adapters, self.description.headers

    @property
    def url(self) -> str:
        return self.description.url or ""

    @property
    def instance(self) -> str:
        return self.description.instance or self.name

    @property
    def asleep(self) -> bool:
        # With no bridge, nothing would tell of its waking.
        return self.description.asleep and self.state != UNHEARD

    @property
    def healthy(self) -> bool:
        # Without a URL the router cannot ask the engine, so it has only the state from the bridge.
        return self.reachable and self.probe_at is None if self.description.url else self.state != "down"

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
        self.is_disaggregated = False  # whether any worker has only the prefill or the decode role

    def sync(self, known: Mapping[str, KnownWorker], now: float, running: Iterable[str] = ()) -> list[str]:
        """Take in the workers that the bridges report now, and return the names of those now forgotten.

        `running` names bridges that are known to run even if they report no worker.
        """
        changed = False
        for name, (description, state, bridge, counters, load) in known.items():
            worker = self.workers.get(name)
            before = worker and worker.description
            changed = changed or (before is not description and before != description)
            changed = changed or not worker or worker.state != state
            if not worker:
                worker = self.workers[name] = FleetWorker(name, description, state, bridge, now)
            elif description.url != worker.description.url or (
                worker.state in _OUT_OF_TOUCH and state not in _OUT_OF_TOUCH
            ):
                worker.reachable, worker.failures, worker.probe_at = True, 0, None
                worker.hit_reports, worker.no_render_until = HitReports(), {}
            if description.adapters != worker.description.adapters:
                worker.adapters = description.adapters
            if description.headers != worker.description.headers:
                worker.headers = description.headers
            worker.description, worker.state, worker.bridge = description, state, bridge
            worker.alive_at, worker.left_out_since = now, None
            worker.counters, worker.load = counters, load

        bridges = {*running, *(each.bridge for each in known.values())}
        forgotten = []
        for name in self.workers.keys() - known.keys():
            worker = self.workers[name]
            changed, worker.state, worker.load = changed or worker.state != UNHEARD, UNHEARD, None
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

    def only_model(self) -> str | None:
        """The fleet's model, if all workers have the same."""
        models = {worker.description.model for worker in self.workers.values()}
        return models.pop() if len(models) == 1 else None

    def at(self, url: str) -> list[FleetWorker]:
        """Every rank of the engine at this URL."""
        return [worker for worker in self.workers.values() if worker.description.url == url]

    def set_adapters(self, url: str, adapters: tuple[str, ...]) -> bool:
        """Take an engine's own list of its adapters, which its bridge may not have yet. Return if it is news."""
        changed = [worker for worker in self.at(url) if set(worker.adapters) != set(adapters)]
        for worker in changed:
            worker.adapters = adapters
        if changed:
            self._list_models()
        return bool(changed)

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

    def urls_to_check(self) -> set[str]:
        """The engines that need a health check. One whose events are live and that answers needs none."""
        return {w.url for w in self.workers.values() if w.url and (w.state != LIVE or not w.reachable)}

    def workers_to_probe(self, now: float) -> list[FleetWorker]:
        """The resting workers that have rested long enough to be sent a request of the router's own."""
        return [w for w in self.workers.values() if w.probe_at is not None and now >= w.probe_at]

    def set_reachable(self, url: str, reachable: bool, now: float) -> None:
        """Record the result of a health check, or of an attempt to connect, for every rank of an engine."""
        for worker in self.at(url):
            worker.reachable = reachable
            if reachable:
                worker.alive_at = now

    def record_success(self, worker: FleetWorker) -> None:
        worker.failures, worker.probe_at = 0, None

    def record_failure(self, worker: FleetWorker, now: float) -> None:
        """Count a failed request. An engine that fails at once has no load, so it would attract them all."""
        worker.failures += 1
        if worker.failures >= _MOST_FAILURES:
            worker.probe_at = now + _REST_SECONDS

    def record_busy(self, worker: FleetWorker, now: float) -> None:
        """A busy worker stays healthy. It only yields to the others for a moment."""
        worker.busy_until = now + _BUSY_SECONDS

    def _list_models(self) -> None:
        by_model: dict[str, list[FleetWorker]] = {}
        models_by_name: dict[str, dict[str, None]] = {}  # two models may share an alias
        self.adapters = {}
        self.is_disaggregated = any(w.description.role != "aggregated" for w in self.workers.values())
        for _, worker in sorted(self.workers.items()):
            description = worker.description
            by_model.setdefault(description.model, []).append(worker)
            for name in (description.model, *description.aliases):
                models_by_name.setdefault(name, {})[description.model] = None
            for adapter in worker.adapters:
                self.adapters.setdefault(adapter, description.model)
        self.models = {
            name: [worker for model in models for worker in by_model[model]]
            for name, models in models_by_name.items()
        }


def without_frozen(workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
    """Leave out the workers whose events have stopped, unless no other is live.

    An engine's core publishes the events and its HTTP server is another process, which goes on answering
    health checks and taking requests when the core is frozen.
    """
    if any(worker.state == LIVE for worker in workers):
        return [worker for worker in workers if worker.state != "down"]
    return workers
