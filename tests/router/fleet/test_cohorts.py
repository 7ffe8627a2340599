"""The leaders of the cohorts must give the same answers as a look at each worker."""

import json
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from harness.ports import free_endpoint
from kvbus.consumer.index import connect
from kvbus.http.errors import RequestError
from kvbus.router.context import RequestContext
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.router.fleet.cohorts import Cohorts
from kvbus.router.observers.health import WorkerHealth
from kvbus.router.record import Failure, LegRecord
from kvbus.selection import Selector
from kvbus.stream.messages import Description

BLANK_LEG = dict.fromkeys(LegRecord.__annotations__) | {"runs_model": True, "is_comparable": True}


def description(chance, name, roles):
    return Description(
        engine="vllm",
        model=chance.choice(["m"] * 5 + ["other"]),
        fingerprint="",
        state="live",
        accuracy="exact",
        block_size=16,
        url=f"http://{name}.invalid",
        role=chance.choice(roles),
        release=chance.choice(["0.36.0"] * 5 + ["0.35.0"]),
        adapters=chance.choice([()] * 4 + [("sql",)]),
        context_length=chance.choice([1000] * 5 + [50]),
    )


@pytest.fixture
def router():
    world = SimpleNamespace(now=0.0, described={})
    unused = dict.fromkeys(("api_key", "routed", "learn", "rediscover", "catch_up"), lambda *_: None)
    bridge = SimpleNamespace(descriptions=lambda: world.described, **unused)
    settings = CoreSettings(selector=Selector(), tokenize_timeout=1, clock=lambda: world.now, bridge=bridge)
    with connect(free_endpoint()) as index:
        world.core = RouterCore(index, settings)
        yield world


def workers_of_job(core, request):
    try:
        job = core.director.admission.eligibility.job_for(request)
    except RequestError as error:
        return type(error)
    return job.request.allowed, set(job.pairs), job.decode_alone


@pytest.mark.parametrize("roles", [["aggregated"], ["prefill", "decode", "decode", "aggregated"]])
async def test_a_request_may_go_to_the_same_workers_as_if_each_were_checked(router, roles):
    chance, core = random.Random(1), router.core
    router.described = {f"w{number}": description(chance, f"w{number}", roles) for number in range(60)}
    core.tracker.sync()
    observe = WorkerHealth(core.fleet, lambda: router.now).observe
    answers = set()
    for _ in range(400):
        router.now += 0.05
        worker, other = chance.sample(list(core.fleet.workers.values()), 2)
        match chance.randrange(8):
            case 0:
                change = chance.choice(["drained", "asleep"])
                router.described[worker.name] = replace(worker.description, **{change: chance.random() < 0.3})
                core.tracker.sync()
            case 1:
                core.fleet.set_reachable(worker.url, True, router.now)
            case _:
                outcome = chance.choice(["answered", "answered", "busy", "late", "error", "unreachable"])
                for _ in range(chance.choice([1, 4])):
                    failed = (Failure(other, other.health.answers),)
                    observe(
                        LegRecord(
                            **BLANK_LEG | {"worker": worker, "outcome": outcome, "failed_before": failed}
                        )
                    )
        body = {"model": chance.choice(["m", "m", "sql", "other"]), "prompt": [1] * chance.choice([10, 100])}
        request = RequestContext(route="/v1/completions", raw_body=json.dumps(body).encode())
        await core.director.intake.read(request)
        by_leaders = workers_of_job(core, request)
        request.allows = lambda worker: True
        assert by_leaders == workers_of_job(core, request)
        answers.add(str(by_leaders))
    assert len(answers) > 50


def test_the_one_engine_with_a_render_route_is_in_every_sample_of_a_large_fleet(router):
    chance = random.Random(1)
    alike = description(chance, "w", ["aggregated"])
    router.described = {f"w{number}": alike for number in range(400)}
    router.core.tracker.sync()
    workers = router.core.fleet.workers
    cohorts = Cohorts(workers.values(), troubled=())
    samples = [cohorts.sample(cohorts.leaders)]
    workers["w77"].renders.add("/v1/chat/completions/render")
    samples += [cohorts.sample(cohorts.leaders) for _ in range(400)]
    assert max(map(len, samples)) < 20
    assert all(workers["w77"] in sample for sample in samples[100:])
    assert len(set().union(*samples[:400])) == 400
