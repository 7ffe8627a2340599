"""Requests on a frozen engine, over real sockets. The test makes the checks that a timer otherwise would."""

import asyncio
import time
from contextlib import asynccontextmanager, closing

import pytest

from harness.waiting import until_async
from kvbus.consumer.follower import KnownWorker
from kvbus.http.client.exchange import NoResponse
from kvbus.http.client.pool import HttpClient
from kvbus.router.fleet.fleet import Fleet
from kvbus.router.fleet.freezes import FreezeWatch
from kvbus.router.fleet.probes import Probes
from kvbus.stream.messages import Description
from kvbus.upstream.client import EngineClient
from support.rig import MODEL

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def watching(engine, state):
    """Gives a function that sends a request, one that makes checks, and the HTTP client."""
    fleet = Fleet()
    described = Description(
        engine="vllm",
        model=MODEL,
        url=engine.url,
        state=state,
        fingerprint="",
        accuracy="exact",
        block_size=16,
    )
    fleet.sync({"w": KnownWorker(described, state, "bridge")}, 0)
    with closing(HttpClient()) as http:
        client = EngineClient(http)
        watch = FreezeWatch(
            fleet=fleet, http=http, probes=Probes(fleet=fleet, engines=client, clock=time.monotonic)
        )

        async def status_or_fault():
            try:
                return (await client.post(engine.url, "/v1/completions", {}, [b'{"prompt": "hi"}'], 600))[0]
            except NoResponse as failure:
                return failure.fault

        async with asyncio.TaskGroup() as tasks:

            async def send():
                before = len(engine.seen)
                request = tasks.create_task(status_or_fault())
                await until_async(lambda: len(engine.seen) > before)
                return request

            def check(times):
                for _ in range(times):
                    watch.check(tasks)

            yield send, check, http


async def test_once_a_frozen_engine_is_down_its_requests_fail_and_later_ones_may_move(server):
    engine = server()
    engine.fault = "hold"
    async with watching(engine, "down") as (send, check, _):
        earlier = await send()
        check(3)
        await until_async(lambda: len(engine.seen) == 2)  # the router's own request
        later = await send()
        check(10)
        assert (await earlier, await later) == ("stalled", "unreachable")


async def test_a_long_request_is_left_alone_while_its_engine_answers(server):
    engine = server()
    engine.fault = "hold"
    async with watching(engine, "live") as (send, check, http):
        request = await send()
        for _ in range(40):
            check(1)
            await asyncio.sleep(0)  # any question is sent
            await until_async(lambda: len(http.exchanges[engine.url]) == 1)
        engine.fault = None
        assert await request == 200
