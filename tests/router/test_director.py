"""The director in this process, with no HTTP server in front of it."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest

from harness.ports import free_endpoint
from harness.waiting import until_async
from kvbus.consumer.index import connect
from kvbus.http.errors import InvalidRequest, NotFound, Unavailable
from kvbus.router.api.operations import OperationRoutes
from kvbus.router.api.prompts import prompt_of
from kvbus.router.api.shapes import Query
from kvbus.router.context import RequestContext
from kvbus.router.core import CoreSettings, RouterCore
from kvbus.router.tenant_names import Tenants
from kvbus.selection import Selector, Settings
from support.rig import MODEL

PATH, TOKENS = "/v1/completions", list(range(40))
BODY = json.dumps({"model": MODEL, "prompt": TOKENS}).encode()


@pytest.fixture
def fleet(processes, server):
    """Two engines behind a bridge. The first holds the prompt."""
    engines, bus = [server(), server()], free_endpoint()
    engines[0].cache(TOKENS, {"model": MODEL}, 0)
    processes.bridge(bus, *({"engine": "vllm", "url": engine.url} for engine in engines))
    return bus, engines


@asynccontextmanager
async def core_on(bus, clock=float):
    index = connect(bus)
    async with index:
        await until_async(lambda: len(index.workers()) == 2 and index.match(TOKENS, MODEL))
        selector = Selector(settings=Settings(reservation_seconds=10))
        settings = CoreSettings(selector=selector, tokenize_timeout=1, clock=clock)
        async with RouterCore(index, settings) as core:
            yield core


def lease_for(core, path, body, headers=None):
    return core.director.route(RequestContext(route=path, raw_body=body, headers=headers or {}))


def booked(core):
    return {name: load.requests for name, load in core.dispatcher.loads().items() if load.requests}


def test_a_lease_says_what_to_send_and_its_booking_ends_with_it(fleet):
    bus, (holder, _) = fleet
    now = 0

    async def run():
        nonlocal now
        async with core_on(bus, lambda: now) as core:
            with await lease_for(core, PATH, BODY, {"X-Request-Id": "7"}) as lease:
                assert (lease.worker.url, lease.body, lease.predicted_tokens) == (holder.url, [BODY], 32)
                assert lease.headers == {"X-Request-Id": "7"}
                while now < 100:  # far past the lifetime of a reservation
                    now += 5
                    core.tracker.sync()
                assert booked(core) == {holder.name: 1}
            assert booked(core) == {}

    asyncio.run(run())


def test_a_burst_of_requests_leaves_turns_for_other_work(fleet):
    async def run():
        async with core_on(fleet[0]) as core:
            leases = [asyncio.create_task(lease_for(core, PATH, BODY)) for _ in range(200)]
            await asyncio.sleep(0)
            leases.pop().cancel()  # while it waits for its turn
            done = [0]  # after each turn of the event loop
            while done[-1] < len(leases):
                done.append(sum(lease.done() for lease in leases))
                await asyncio.sleep(0)
            assert max(later - earlier for earlier, later in pairwise(done)) <= 32
            assert sum(booked(core).values()) == 199

    asyncio.run(run())


def test_a_retry_goes_to_each_engine_once(fleet):
    bus, (holder, other) = fleet

    async def run():
        async with core_on(bus) as core:
            first = await lease_for(core, PATH, BODY)
            first.end("unreachable")
            second = await core.director.retry(first)
            first.end("abandoned")  # this must not end the second lease's booking
            assert (first.worker.name, booked(core)) == (holder.name, {other.name: 1})
            second.end("unreachable")
            with pytest.raises(Unavailable):
                await core.director.retry(second)
            assert booked(core) == {}

    asyncio.run(run())


def test_a_request_that_may_have_run_is_not_retried(fleet):
    async def run():
        async with core_on(fleet[0]) as core:
            for outcome in (None, "broke", "stalled", "error", "rejected"):
                lease = await lease_for(core, PATH, BODY)
                if outcome:
                    lease.end(outcome)
                with pytest.raises(Unavailable, match="not sent again"):
                    await core.director.retry(lease)
                assert booked(core) == {}

    asyncio.run(run())


def test_refusals_are_request_errors(fleet):
    async def run():
        async with core_on(fleet[0]) as core:
            for error, path, body in (
                (NotFound, "/sleep", BODY),
                (NotFound, PATH, b'{"model": "other"}'),
                (InvalidRequest, PATH, b'{"model": 1}'),
            ):
                with pytest.raises(error):
                    await lease_for(core, path, body)

    asyncio.run(run())


def test_health_fails_once_the_ingest_thread_has_died(fleet, monkeypatch):
    def die(*_):
        raise SystemExit

    async def run():
        async with core_on(fleet[0]) as core:
            routes = OperationRoutes(core)
            assert (await routes.health(None)).status == 200
            monkeypatch.setattr(core.index.follower, "tick", die)
            await until_async(lambda: not core.index._ingest.is_alive())
            with pytest.raises(Unavailable, match="has died"):
                await routes.health(None)

    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    asyncio.run(run())


@pytest.mark.parametrize("scope", [{"cache_salt": "s" * 65_537}, {"model": f"{MODEL}:{'a' * 4097}"}])
def test_a_salt_or_an_adapter_over_its_limit_is_the_clients_fault(fleet, scope):
    async def run():
        async with core_on(fleet[0]) as core:
            with pytest.raises(InvalidRequest):
                await lease_for(core, PATH, json.dumps({"model": MODEL, "prompt": TOKENS} | scope).encode())

    asyncio.run(run())


@pytest.mark.parametrize("scope", [{"cache_salt": "s" * 65_537}, {"lora_name": "a" * 4097}])
def test_a_query_with_a_salt_or_an_adapter_over_its_limit_is_refused(scope):
    with pytest.raises(InvalidRequest, match="has over"):
        prompt_of(Query(model=MODEL, token_ids=TOKENS, **scope), Tenants(b"", None, ()))
