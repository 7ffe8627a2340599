"""Seeded mixes of broken workers and bad clients, through the router's own stages, in simulated time."""

import asyncio
import heapq
import json
import math
import os
import random
from itertools import count
from types import SimpleNamespace

import pytest

from harness.ports import free_endpoint
from kvbus.consumer.index import connect
from kvbus.http.client.exchange import NoResponse
from kvbus.http.errors import RequestError
from kvbus.router.context import RequestContext
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.selection import Selector
from kvbus.stream.messages import Description
from kvbus.upstream.responses import outcome_of
from support.rig import MODEL

SEEDS = int(os.environ.get("SEEDS", "3"))
REQUESTS, PER_SECOND = 700, 10
TOKEN, ERROR = b'data: {"choices": [{"text": "a"}]}\n\n', b'data: {"error": {"code": 500}}\n\n'
# A worker with any of the last three faults passes the router's probe.
WORKER_FAULTS = (400, 401, 404, 500, 502, 503, "hangs_up", "error_event", "error_midway", "500_for_clients")
CLIENT_FAULTS = (400, 401, 404, 500, "hangs_up", "error_event", "error_midway")


class Simulation:
    """With `retries` it stands for the proxy, and without for the picker."""

    def __init__(self, index, seed, retries):
        self.random = chance = random.Random(seed)
        self.retries = retries
        self.now = 0.0
        self.agenda = []
        self.order = count()
        names = [f"w{number}" for number in range(chance.randint(3, 8))]
        broken = chance.sample(names, chance.randint(0, len(names) // 2))
        self.faults = {name: chance.choice(WORKER_FAULTS) for name in broken}
        self.breaks_at = {name: chance.choice((0, 5, 15)) for name in broken}
        self.bad_clients = chance.sample(CLIENT_FAULTS, chance.randint(0, 2))
        self.bad_share = chance.uniform(0.05, 0.5) if self.bad_clients else 0
        self.sent = []  # each try's worker, and whether that was broken
        fixed = {
            "engine": "vllm",
            "model": MODEL,
            "fingerprint": "",
            "state": "live",
            "accuracy": "exact",
            "block_size": 16,
        }
        described = {name: Description(url=f"http://{name}.invalid", **fixed) for name in names}
        unused = dict.fromkeys(("api_key", "routed", "learn", "rediscover", "catch_up"), lambda *_: None)
        bridge = SimpleNamespace(descriptions=lambda: described, **unused)
        settings = CoreSettings(
            selector=Selector(), tokenize_timeout=1, clock=lambda: self.now, bridge=bridge
        )
        self.core = RouterCore(index, settings)
        self.core.engines.post = self.core.engines.get = self.answer_probe

    def fault_of(self, name):
        return self.faults[name] if self.now >= self.breaks_at.get(name, math.inf) else None

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), action, arguments))

    async def run(self):
        for step in range(2 * REQUESTS // PER_SECOND):
            self.after(step / 2, self.check)
        arrival = 0
        for _ in range(REQUESTS):
            arrival += self.random.expovariate(PER_SECOND)
            self.after(arrival, self.arrive)
        while self.agenda:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            await action(*arguments)

    async def check(self):
        self.core.tracker.sync()
        for worker in self.core.fleet.workers_to_probe(self.now):
            await self.core.probes.judge(worker)

    async def answer_probe(self, url, *_):
        fault = self.fault_of(url.removeprefix("http://").removesuffix(".invalid"))
        if fault == "hangs_up":
            raise NoResponse("broke")
        return (fault if isinstance(fault, int) else 200), b""

    async def arrive(self):
        chance = self.random
        own_fault = chance.choice(self.bad_clients) if chance.random() < self.bad_share else None
        prompt = [1, 2] if own_fault else [chance.randrange(50)] * chance.randint(10, 200)
        body = json.dumps({"model": MODEL, "prompt": prompt, "stream": chance.random() < 0.7}).encode()
        request = RequestContext(route="/v1/completions", raw_body=body)
        self.send(await self.core.director.route(request), own_fault)

    def send(self, lease, own_fault):
        fault = self.fault_of(lease.worker.name)
        self.sent.append((lease.worker.name, bool(fault)))
        self.after(self.random.uniform(0.005, 0.05), self.respond, lease, own_fault, fault or own_fault)

    async def respond(self, lease, own_fault, fault):
        is_streamed = lease.request.body.is_streamed
        if fault is None or (fault == "error_midway" and is_streamed):
            lease.accept(streamed=is_streamed)
            if is_streamed:
                lease.received(TOKEN)
            self.after(
                self.random.uniform(0.02, 0.2 if fault else 3), self.finish, lease, ERROR if fault else TOKEN
            )
        elif fault == "error_event" and is_streamed and not self.retries:
            lease.accept(streamed=True)
            await self.finish(lease, ERROR)
        else:
            lease.request.was_error_event = fault == "error_event" and is_streamed
            self.end(
                lease,
                "broke" if fault == "hangs_up" else outcome_of(fault if isinstance(fault, int) else 500),
            )
            if self.retries:
                try:
                    self.send(await self.core.director.retry(lease), own_fault)
                except RequestError:
                    return

    async def finish(self, lease, last_event):
        lease.received(last_event)
        self.end(lease, "answered")

    def end(self, lease, outcome):
        lease.end(outcome)
        for name, worker in self.core.fleet.workers.items():
            assert worker.healthy or self.fault_of(name), f"{name} was rested at {self.now:.1f} s"


@pytest.fixture(scope="module")
def index():
    with connect(free_endpoint()) as empty:
        yield empty


@pytest.mark.parametrize("retries", [True, False], ids=["proxy", "picker"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_healthy_worker_is_rested_and_a_broken_one_gets_few_requests(index, seed, retries):
    simulation = Simulation(index, f"{seed} {retries}", retries)
    asyncio.run(simulation.run())
    mix = simulation.faults, simulation.bad_clients, simulation.bad_share
    for name in simulation.faults:
        places = [at for at, sent in enumerate(simulation.sent) if sent == (name, True)]
        if later := len(places[10:]):
            assert later < 0.05 * (len(simulation.sent) - places[9]), (name, later, mix)
    used = {name for name, _ in simulation.sent[-REQUESTS // 2 :]}
    assert used >= simulation.core.fleet.workers.keys() - simulation.faults.keys(), mix
    assert not any(load.requests for load in simulation.core.dispatcher.loads().values())
