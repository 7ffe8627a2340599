"""`kvbus.Router`, as a Python program uses it."""

import asyncio
import json

import pytest

import kvbus
from harness.ports import free_endpoint
from harness.waiting import PATIENCE, until_async
from kvbus.selection import Selector
from support.rig import MODEL
from support.serving import tokenize

PATH = "/v1/chat/completions"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "What is a river? " * 4}]}


def test_a_request_goes_in_and_a_lease_comes_out(processes, server):
    engines, bus, selector = [server(adapters=["sql"]), server()], free_endpoint(), Selector()
    holder, other = engines
    holder.cache(tokenize(CHAT), CHAT, 0)
    processes.bridge(bus, *({"engine": "vllm", "url": engine.url} for engine in engines))

    def booked():
        return {name: load.prefill_tokens for name, load in selector.loads(0).items() if load.requests}

    async def refusal(leasing):
        with pytest.raises(kvbus.Refused) as raised:
            await leasing
        return raised.value.status

    async def run():
        async with kvbus.Router(
            bus, selector=selector, api_key="engines", tokenize_timeout=PATIENCE
        ) as router:
            await until_async(
                lambda: len(selector.loads(0)) == 2 and router.index.match(tokenize(CHAT), MODEL)
            )
            client = {"Host": "router", "Authorization": "Bearer client", "X-Request-Id": "7"}
            with await router.lease(PATH, CHAT, client) as lease:
                assert (lease.url, lease.predicted_tokens, json.loads(lease.body)) == (holder.url, 80, CHAT)
                assert (lease.headers["Authorization"], lease.headers["X-Request-Id"]) == (
                    "Bearer engines",
                    "7",
                )
                assert "Host" not in lease.headers and booked() == {holder.name: len(tokenize(CHAT)) - 80}
                lease.responded(200)
                lease.received(b"{}")
                assert booked() == {holder.name: 0}
                assert await refusal(lease.retry()) == 503
            assert booked() == {}

            with await router.lease(PATH, json.dumps(CHAT | {"model": f"{MODEL}:sql"})) as lease:
                assert json.loads(lease.body)["model"] == "sql"
            with await router.lease(PATH, CHAT, among=f"{other.url}/v1") as lease:
                assert (lease.worker, lease.predicted_tokens) == (other.name, 0)

            lease = await router.lease(PATH, CHAT)
            lease.responded(429)
            lease = await lease.retry()
            assert list(booked()) == [other.name]
            del lease
            await until_async(lambda: not booked())

            wrong = {404: (PATH, CHAT | {"model": "other"}), 400: (PATH, b"{"), 422: (PATH, {"model": 1})}
            assert {status: await refusal(router.lease(*each)) for status, each in wrong.items()} == {
                status: status for status in wrong
            }
            assert await refusal(router.lease(PATH, CHAT, among=[])) == 503
            assert await refusal(router.lease(PATH, CHAT | {"user": object()})) == 400
        with pytest.raises(RuntimeError, match="async with"):
            await router.lease(PATH, CHAT)

    asyncio.run(run())


@pytest.mark.parametrize("sidecars", [False, True])
def test_a_prefill_worker_is_booked_only_for_a_sidecar(processes, server, sidecars):
    engines, bus, selector = {"prefill": server(), "decode": server()}, free_endpoint(), Selector()
    processes.bridge(
        bus, *({"engine": "vllm", "url": each.url, "role": role} for role, each in engines.items())
    )

    async def run():
        async with kvbus.Router(bus, selector=selector, sidecars=sidecars) as router:
            await until_async(lambda: len(selector.loads(0)) == 2)
            with await router.lease(PATH, CHAT) as lease:
                assert (lease.url, lease.prefill_url) == (
                    engines["decode"].url,
                    engines["prefill"].url if sidecars else None,
                )
            assert not any(load.requests for load in selector.loads(0).values())

    asyncio.run(run())
