"""The workers that requests may go to, and whether each is healthy. It does no I/O and is given the time.

The index forgets a worker as soon as its bridge goes quiet. The fleet keeps it for longer, because an engine
can still serve requests while its bridge is down.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from kvbus.base.terms import LIVE
from kvbus.consumer.follower import KnownWorker
from kvbus.http.errors import NotFound, Unavailable
from kvbus.router.fleet.cohorts import Cohorts
from kvbus.router.fleet.worker import UNHEARD, FleetWorker
from kvbus.stream.messages import Pool
from kvbus.upstream.worker import split_model_name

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
        self.engines: set[str] = set()  # the kinds of engine
        # By model: an engine has given a prompt another length than the router had.
        self.tokens_doubted_until: dict[str, float] = {}
        self._by_url: dict[str, list[FleetWorker]] = {}
        self._troubled: set[FleetWorker] = set()
        self._cohorts: Cohorts | None = None

    @property
    def cohorts(self) -> Cohorts:
        if not self._cohorts:
            self._cohorts = Cohorts((self.workers[name] for name in sorted(self.workers)), self._troubled)
        return self._cohorts

    def note_trouble(self, worker: FleetWorker, now: float) -> None:
        """Call this after any change that may make a worker troubled. Its recovery needs no call."""
        if worker not in self._troubled and worker.is_troubled(now):
            self._troubled.add(worker)
            self._cohorts = None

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
        troubled = {worker for worker in self.workers.values() if worker.is_troubled(now)}
        if troubled != self._troubled:
            self._troubled = troubled
            self._cohorts = None
        return forgotten

    def leaders(self, model: str) -> Sequence[FleetWorker]:
        """As `serving`, but only one worker of each cohort."""
        return self.cohorts.leaders_among(model, self.serving(model))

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
        models = {worker.model for worker in self.cohorts.leaders}
        return models.pop() if len(models) == 1 else None

    def at(self, url: str) -> list[FleetWorker]:
        """Every rank of the engine at this URL."""
        return self._by_url.get(url, [])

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
            self.note_trouble(worker, now)

    def set_drained(self, worker: FleetWorker, drained: bool, now: float) -> None:
        """This holds at this router alone."""
        worker.is_drained_here = drained
        self.note_trouble(worker, now)

    def record_busy(self, worker: FleetWorker, now: float) -> None:
        """A busy worker stays healthy. It only yields to the others for a moment."""
        worker.busy_until = now + _BUSY_SECONDS
        self.note_trouble(worker, now)

    def _list_models(self) -> None:
        by_model: dict[str, list[FleetWorker]] = {}
        models_by_name: dict[str, dict[str, None]] = {}  # two models may share an alias
        self._cohorts = None
        self._by_url = {}
        for worker in self.workers.values():
            self._by_url.setdefault(worker.url, []).append(worker)
        self.engines = {worker.engine for worker in self.workers.values()}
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
