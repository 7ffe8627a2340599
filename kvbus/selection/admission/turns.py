"""Gives each request its turn, through the gate of its model."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from kvbus.base.terms import Role
from kvbus.selection.admission.gate import Gate
from kvbus.selection.admission.occupancy import Occupancy
from kvbus.selection.admission.waiter import Ending, Waiter
from kvbus.selection.policy import Policy
from kvbus.selection.terms import NoWorker, QueueFull, Request, Settings, Worker

_RECHECK_EVERY = 1.0  # seconds


class Turns:
    """All that wait in one router. Models share only the limits on their number and size.

    Attributes:
        most_bytes: The limit on the sum of their `Waiter.size`.
    """

    def __init__(self, settings: Settings, make_gate: Callable[[], Gate]) -> None:
        self.most_bytes = math.inf
        self._occupancy = Occupancy()
        self._settings = settings
        self._make_gate = make_gate
        self._gates: dict[str, Gate] = {}  # by model
        self._waiters: dict[str, tuple[Waiter, str]] = {}  # by request, each with its model
        self._recheck_at = -math.inf

    def __len__(self) -> int:
        return len(self._waiters)

    def set_workers(self, workers: Iterable[Worker], serving: Sequence[Worker]) -> None:
        """`serving` are those of the `workers` that are not drained."""
        models = {worker.model for worker in workers}
        self._gates = {model: gate for model, gate in self._gates.items() if model in models or gate.queue}
        self._gates |= {model: self._make_gate() for model in models - self._gates.keys()}
        for gate in self._gates.values():
            gate.workers = {}
            gate.prompt_workers = []
        for worker in serving:
            gate = self._gates[worker.model]
            gate.workers[worker.name] = worker
            if worker.role != "decode":
                gate.prompt_workers.append(worker.name)
        self._recheck_at = -math.inf

    def waiting_for_each_pool(self) -> Counter[tuple[str, Role]]:
        """How many requests wait for the workers of each model and role."""
        counts = Counter[tuple[str, Role]]()
        for model, gate in self._gates.items():
            for need, count in gate.queue.lengths():
                roles = {gate.workers[name].role for name in need.workers if name in gate.workers}
                counts.update({(model, role): count for role in roles})
        return counts

    def gate(self, model: str) -> Gate:
        return self._gates[model]

    def find(self, request: str) -> Waiter | None:
        return found[0] if (found := self._waiters.get(request)) else None

    def has(self, waiter: Waiter) -> bool:
        return self.find(waiter.job.request.id) is waiter

    def model_of(self, waiter: Waiter) -> str | None:
        return self._waiters[waiter.job.request.id][1] if self.has(waiter) else None

    def take_turn(
        self, waiter: Waiter, able: Sequence[Worker], policy: Policy, now: float
    ) -> Sequence[Worker]:
        """Return those of the `able` workers on which the job may be booked now. If there are none, it waits."""
        request = waiter.job.request
        is_waiting = self.has(waiter)
        if not (able or is_waiting):
            raise no_worker(request)
        model = self._waiters[request.id][1] if is_waiting else able[0].model
        gate = self._gates[model]
        gate.now = now
        if self._settings.queue == "none" or gate.is_open_to(able):
            return able
        need = gate.need_of(waiter, able, policy)
        room, reason = gate.room_for(waiter, need)
        if room and gate.queue.is_turn_of(waiter, need, [worker.name for worker in room], now):
            self.discard(waiter, is_admitted=True)
            return sorted(room, key=lambda worker: worker.name)
        if not is_waiting:
            self._make_way(waiter)
            self._occupancy.add(waiter)
            self._waiters[request.id] = waiter, model
        if not (room and waiter.reason):
            waiter.reason = reason
        gate.queue.add(waiter, need, now)
        return ()

    def discard(self, waiter: Waiter, *, is_admitted: bool = False) -> None:
        if self.has(waiter):
            _, model = self._waiters.pop(waiter.job.request.id)
            self._occupancy.remove(waiter)
            self._gates[model].queue.remove(waiter, is_admitted=is_admitted)

    def wake(self, model: str | None, count: int, now: float) -> None:
        """Wake up to `count` more of this model's waiters, or of each model's, if they have room."""
        for name, gate in self._gates.items() if self._waiters else ():
            if gate.queue and model in (None, name):
                gate.now = now
                gate.queue.wake(count)

    def tick(self, now: float) -> None:
        is_due = now >= self._recheck_at
        if is_due:
            self._recheck_at = now + _RECHECK_EVERY
        for gate in self._gates.values():
            gate.tick(now)
            if is_due:
                gate.queue.recheck()

    def close(self) -> None:
        """End every wait."""
        for waiter, _ in list(self._waiters.values()):
            self.end(waiter, "closed")

    def end(self, waiter: Waiter, why: Ending) -> None:
        self.discard(waiter)
        waiter.ended = why
        waiter.wake()

    def _make_way(self, newcomer: Waiter) -> None:
        """While the queue is full, refuse the newest request of the tenant that has most in it."""
        while self._is_full_for(newcomer):
            newest = self._occupancy.to_displace(newcomer.job.request.tenant)
            if not (newest and newest.can_be_displaced):
                raise self.full()
            self.end(newest, "displaced")

    def _is_full_for(self, newcomer: Waiter) -> bool:
        if self._waiters and self._occupancy.bytes + newcomer.size > self.most_bytes:
            return True
        return sum(gate.queue.asleep for gate in self._gates.values()) >= self._settings.queue_limit

    def full(self) -> QueueFull:
        return QueueFull(f"the workers are busy and {len(self)} requests wait; try again later")


def no_worker(request: Request) -> NoWorker:
    return NoWorker(f"no {request.role} worker can take the request; add one, or stop draining one")
