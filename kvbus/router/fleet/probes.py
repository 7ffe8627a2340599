"""Asks the engines that are in doubt whether they are up, and whether they can generate."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from kvbus.http.client.exchange import NoResponse
from kvbus.http.client.pool import HostSilent, OutOfSockets
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.worker import FleetWorker
from kvbus.upstream.client import EngineClient
from kvbus.upstream.responses import Outcome, outcome_of

log = logging.getLogger("kvbus")

_CHECK_EVERY = 0.5
_CHECK_TIMEOUT = 2.0
_PROBE_TIMEOUT = 10.0


@dataclass(frozen=True, kw_only=True)
class Probes:
    fleet: Fleet
    engines: EngineClient
    clock: Callable[[], float]

    async def run(self) -> None:
        """Check each engine in a task of its own, so that one that hangs does not delay the others."""
        running: dict[str | FleetWorker, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as checks:
            while True:
                running = {subject: check for subject, check in running.items() if not check.done()}
                for url in self.fleet.urls_to_check() - running.keys():
                    running[url] = checks.create_task(self._check(url))
                for worker in set(self.fleet.workers_to_probe(self.clock())) - running.keys():
                    running[worker] = checks.create_task(self.judge(worker))
                await asyncio.sleep(_CHECK_EVERY)

    async def judge(self, worker: FleetWorker) -> None:
        """Find out whether a worker's failures are its own."""
        health = worker.health
        answers = health.answers
        outcome = await self.ask_for_a_token(worker, _PROBE_TIMEOUT)
        if outcome in ("unauthorized", "not_found"):
            # An engine for embeddings refuses the probe, and so does one whose key only clients have.
            is_broken = outcome == health.last_failure and await self._a_peer_answers(worker)
        elif outcome == "stalled":  # the probe may only be waiting in a long queue
            is_broken = health.is_resting or (health.last_failure == "stalled" and not health.answering)
        else:
            is_broken = outcome in ("error", "gateway_error", "broke", "unreachable")
        if not outcome or health.answers != answers:
            return
        if is_broken and not health.is_resting:
            log.warning(
                "%s gets no more requests, as it fails the router's own too (%s); see its log",
                worker.name,
                outcome,
            )
        health.record_probe(self.clock(), passed=not is_broken)
        self.fleet.note_trouble(worker, self.clock())

    async def ask_for_a_token(self, worker: FleetWorker, timeout: float) -> Outcome | None:
        """Its other routes may well answer while it cannot generate. None means that it could not be asked."""
        body = {"model": worker.served_name(worker.model), "prompt": "ping", "max_tokens": 1}
        headers = {**self.engines.own_headers(worker.url), **worker.headers}
        asking = self.engines.post(
            worker.url, "/v1/completions", headers, [msgspec.json.encode(body)], timeout
        )
        return await _outcome(asking, outcome_of)

    async def ask_for_models(self, url: str, timeout: float) -> Outcome | None:
        """Every engine has this route, and unlike some engines' /health it generates no token."""
        asking = self.engines.get(url, "/v1/models", self.engines.own_headers(url), timeout)
        # A 401 also shows that the engine is up.
        return await _outcome(asking, lambda status: "answered" if status < 500 else "error")

    async def _check(self, url: str) -> None:
        if outcome := await self.ask_for_models(url, _CHECK_TIMEOUT):
            self.fleet.set_reachable(url, outcome == "answered", self.clock())

    async def _a_peer_answers(self, worker: FleetWorker) -> bool:
        peers = [peer for peer in self.fleet.peers(worker) if peer.kind == worker.kind and peer.is_usable]
        best = max(peers, key=lambda peer: peer.health.answers, default=None)
        return best is not None and await self.ask_for_a_token(best, _PROBE_TIMEOUT) == "answered"


async def _outcome(
    asking: Awaitable[tuple[int, bytearray]], of_status: Callable[[int], Outcome]
) -> Outcome | None:
    try:
        status, _ = await asking
    except OutOfSockets:
        return None
    except HostSilent:
        return "stalled"
    except NoResponse as failure:
        return failure.fault
    return of_status(status)
