"""The workers that requests may go to, and whether each is healthy. It does no I/O and is given the time.

The index forgets a worker as soon as its bridge goes quiet. The fleet keeps it for longer, because an engine
can still serve requests while its bridge is down.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Self

from kvbus.base.terms import LIVE, EngineLoad
from kvbus.consumer.follower import KnownWorker
from kvbus.http.errors import NotFound, Unavailable
from kvbus.router.fleet.health import Health
from kvbus.stream.messages import Description, Pool
from kvbus.upstream.worker import EngineWorker, split_model_name

UNHEARD: Final = "unheard"  # the state of a worker that no bridge reports

_REMOVED_AFTER = 5.0  # seconds for which its bridge reports other workers, but not this one
_FORGOTTEN_AFTER = 60.0  # seconds without hearing from its bridge or its engine
_BUSY_SECONDS = 1.0  # for which a worker that has refused a request as too busy comes last
_MOST_REMEMBERED = 4096  # names of models and adapters that no worker has any more
_OUT_OF_TOUCH = (UNHEARD, "connecting", "down")  # states after which the engine may be another process


class ScaledToZero(Unavailable):
    """There is no worker for a model that may get one.

    `model` is the fleet's own name for it, and so is safe in a label. It is empty if no worker at all is known.
    """

    def __init__(self, message: str, model: str = "") -> None:
        super().__init__(message)
        self.model = model


@dataclass(eq=False, kw_only=True)
class FleetWorker(EngineWorker):
    """What the router knows about one worker, apart from its cache and its bookings.

    Its `adapters` and `headers` start as the description has them, and follow what the router learns from the engine.
    """

    description: Description
    bridge: str
    alive_at: float  # when its bridge last reported it, or its engine last answered
    left_out_since: float | None = None  # since when its bridge has reported only other workers
    life: int = 0  # rises whenever its engine may have become another process
    reachable: bool = True
    health: Health = field(default_factory=Health)
    busy_until: float = 0.0
    tokens_doubted_until: float = 0.0  # its engine has given a prompt another length than the router had
    reports_hits: bool = False  # whether a response of its engine has counted cached tokens
    is_drained_here: bool = False  # at this router alone
    counters: Mapping[str, int] = field(default_factory=dict)
    load: tuple[EngineLoad, float] | None = None  # the engine's report, and when it was true

    @classmethod
    def first_heard(cls, name: str, known: KnownWorker, now: float) -> Self:
        described = known.description
        worker = cls(
            name=name,
            url=described.url or "",
            engine=described.engine,
            model=described.model,
            adapters=described.adapters,
            headers=described.headers,
            state=known.state,
            description=described,
            bridge=known.bridge,
            alive_at=now,
        )
        worker.describe(described)
        return worker

    def describe(self, described: Description) -> None:
        """Take a new description from its bridge."""
        if described.adapters != self.description.adapters:
            self.adapters = described.adapters
        if described.headers != self.description.headers:
            self.headers = described.headers
        self.description = described
        self.url = described.url or ""
        self.engine = described.engine
        self.model = described.model
        self.aliases = described.aliases
        self.role = described.role
        self.rank = described.rank
        self.hand_off = described.hand_off
        self.release = described.release
        self.hints = described.hints
        self.context_length = described.context_length or math.inf

    def start_new_life(self) -> None:
        """Forget all that was learned from its engine's earlier process."""
        self.life += 1
        self.reachable = True
        self.health = Health()
        self.reports_hits = False
        self.fingerprint = None
        self.renders = set()
        self.no_render_until = {}

    @property
    def instance(self) -> str:
        return self.description.instance or self.name

    @property
    def asleep(self) -> bool:
        # With no bridge, nothing would tell of its waking.
        return self.description.asleep and self.state != UNHEARD

    @property
    def is_drained(self) -> bool:
        """Whether it is drained at this router, or for all routers at its bridge."""
        return self.is_drained_here or self.description.drained

    @property
    def healthy(self) -> bool:
        # Without a URL the router cannot ask the engine, so it has only the state from the bridge.
        return self.reachable and not self.health.is_resting if self.url else self.state != "down"

    @property
    def takes_requests(self) -> bool:
        return not (self.asleep or self.is_drained)

    @property
    def is_usable(self) -> bool:
        return self.healthy and self.takes_requests


class Fleet:
    """The known workers by name and by model, with their health. `sync` keeps it up to date."""

    def __init__(self) -> None:
        self.workers: dict[str, FleetWorker] = {}
        self.models: dict[str, list[FleetWorker]] = {}  # by a model's name or alias; replaced on any change
        self.adapters: dict[str, str] = {}  # the model of each listed adapter
        self.pools: Sequence[Pool] = ()
        self._ever_served: dict[str, str] = {}  # the model of each name or adapter, most recent last
        self.is_disaggregated = False  # whether any worker has only the prefill or the decode role
        self.prefill_workers = 0
        self.has_mixed_contexts = False  # whether the workers of some model differ in their context length

    def sync(
        self,
        known: Mapping[str, KnownWorker],
        now: float,
        running: Iterable[str] = (),
        gone: Collection[str] = (),
    ) -> list[str]:
        """Take in the workers that the bridges report now, and return the names of those now forgotten.

        `running` names bridges that are known to run even if they report no worker, and `gone` the workers whose
        Pods have left their pools.
        """
        changed = False
        for name, heard in known.items():
            described = heard.description
            if not (worker := self.workers.get(name)):
                worker = self.workers[name] = FleetWorker.first_heard(name, heard, now)
                changed = True
            is_back = worker.state in _OUT_OF_TOUCH and heard.state not in _OUT_OF_TOUCH
            if is_back or described.url != worker.description.url:
                worker.start_new_life()
            if described is not worker.description:
                changed = changed or described != worker.description
                worker.describe(described)
            changed = changed or worker.state != heard.state
            worker.state = heard.state
            worker.bridge = heard.bridge
            worker.counters = heard.counters
            worker.load = heard.load
            worker.alive_at = now
            worker.left_out_since = None

        bridges = {*running, *(each.bridge for each in known.values())}
        forgotten = []
        for name in self.workers.keys() - known.keys():
            worker = self.workers[name]
            changed = changed or worker.state != UNHEARD
            worker.state = UNHEARD
            worker.load = None
            if worker.bridge not in bridges:
                worker.left_out_since = None
            elif worker.left_out_since is None:
                worker.left_out_since = now
            removed = worker.left_out_since is not None and now - worker.left_out_since > _REMOVED_AFTER
            if removed or name in gone or now - worker.alive_at > _FORGOTTEN_AFTER:
                forgotten.append(self.workers.pop(name).name)
        if changed or forgotten:
            self._list_models()
        return forgotten

    def serving(self, model: str) -> Sequence[FleetWorker]:
        """The workers of a model, by its name or an alias. There is at least one."""
        if workers := self.models.get(model):
            return workers
        if idle := self.idle_model(model):
            raise ScaledToZero(f"the model {idle!r:.200} has no worker at present; try again", idle)
        if not self.workers:
            raise ScaledToZero("no worker is known; check the bridge and the bus address")
        known = ", ".join(sorted(self.models)[:50])
        raise NotFound(f"no worker serves the model {model!r:.200}; the models are: {known}")

    def idle_names(self) -> dict[str, str]:
        """The model of each name or adapter that a pool has or a worker once had, if that model has no worker now."""
        known = self._ever_served | {
            name: model for pool in self.pools for name, model in pool.models.items()
        }
        return {name: model for name, model in known.items() if model not in self.models}

    def idle_model(self, asked: str) -> str | None:
        """The model that a request's `model` means, if that has no worker now."""
        names = self.idle_names()
        return names.get(split_model_name(asked, names, {})[0])

    def only_model(self) -> str | None:
        """The fleet's model, if all workers have the same."""
        models = {worker.model for worker in self.workers.values()}
        return models.pop() if len(models) == 1 else None

    def at(self, url: str) -> list[FleetWorker]:
        """Every rank of the engine at this URL."""
        return [worker for worker in self.workers.values() if worker.url == url]

    def peers(self, worker: FleetWorker) -> Iterator[FleetWorker]:
        """The other workers with its model and role."""
        alike = self.models.get(worker.model, ())
        return (other for other in alike if other.role == worker.role and other is not worker)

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

    def urls_to_check(self) -> set[str]:
        """The engines that need a health check. One whose events are live and that answers needs none."""
        return {w.url for w in self.workers.values() if w.url and (w.state != LIVE or not w.reachable)}

    def workers_to_probe(self, now: float) -> list[FleetWorker]:
        """The workers that are due to be sent a request of the router's own. A sleeping engine cannot run one."""
        awake = (worker for worker in self.workers.values() if not worker.asleep)
        return [w for w in awake if w.health.probe_at is not None and now >= w.health.probe_at]

    def set_reachable(self, url: str, reachable: bool, now: float) -> None:
        """Record the result of a health check, or of an attempt to connect, for every rank of an engine."""
        for worker in self.at(url):
            worker.reachable = reachable
            if reachable:
                worker.alive_at = now

    def record_busy(self, worker: FleetWorker, now: float) -> None:
        """A busy worker stays healthy. It only yields to the others for a moment."""
        worker.busy_until = now + _BUSY_SECONDS

    def _list_models(self) -> None:
        by_model: dict[str, list[FleetWorker]] = {}
        models_by_name: dict[str, dict[str, None]] = {}  # two models may share an alias
        self.adapters = {}
        self.is_disaggregated = any(w.role != "aggregated" for w in self.workers.values())
        self.prefill_workers = sum(w.role == "prefill" for w in self.workers.values())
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
        served = self.adapters | {name: workers[0].model for name, workers in self.models.items()}
        earlier = [pair for pair in self._ever_served.items() if pair[0] not in served]
        self._ever_served = dict(earlier[-_MOST_REMEMBERED:]) | served
        lengths = ({worker.description.context_length for worker in each} for each in self.models.values())
        self.has_mixed_contexts = any(len(each) > 1 for each in lengths)


def without_frozen(workers: Sequence[FleetWorker]) -> Sequence[FleetWorker]:
    """Leave out the workers whose events have stopped, unless no other is live.

    An engine's core publishes the events and its HTTP server is another process, which goes on answering
    health checks and taking requests when the core is frozen.
    """
    if any(worker.state == LIVE for worker in workers):
        return [worker for worker in workers if worker.state != "down"]
    return workers
