"""A program on `kvbus.Router`, written to the docs of 455d372. It is never updated.

Its argument is the bus of the Keepsake fleet.
"""

import asyncio
import json
import sys

import aiohttp

import kvbus
from kvbus.selection import Selector, Settings, make_policy

PATH = "/v1/completions"
REQUEST = {"model": "org/model", "prompt": "an embedded router's prompt, which fills three blocks"}


async def forward(session, lease):
    async with session.post(lease.url + PATH, data=lease.body, headers=lease.headers) as reply:
        lease.responded(reply.status)
        lease.received(content := await reply.read())
    return json.loads(content)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def refusal_of(routing):
    try:
        await routing
    except kvbus.Refused as refusal:
        return refusal.status


async def main(bus):
    selector = Selector(make_policy("kv", {}), Settings(prefill_tokens_per_second=1000), seed=1)
    router = kvbus.Router(bus, selector=selector, api_key="engine-key", tokenize_timeout=30, sidecars=True)
    async with router, aiohttp.ClientSession() as session:
        await router.index.wait_ready_async(timeout=30)
        await eventually(lambda: [each.state for each in router.index.workers().values()] == ["live"] * 4)
        urls = {name: status.url for name, status in router.index.workers().items()}

        def booked():
            return sum(load.requests for load in selector.loads(asyncio.get_running_loop().time()).values())

        with await router.lease(PATH, REQUEST, {"Authorization": "Bearer client-key"}) as first:
            assert (first.predicted_tokens, first.prefill_url, booked()) == (0, None, 1)
            assert (await forward(session, first))["authorization"] == "Bearer engine-key"
        assert booked() == 0

        await eventually(lambda: router.index.match(list(REQUEST["prompt"].encode()), "org/model"))
        with await router.lease(PATH, json.dumps(REQUEST).encode()) as second:
            assert (second.worker, second.url) == (first.worker, urls[first.worker])
            assert second.predicted_tokens == (await forward(session, second))["usage"]["kept"] == 48

        [other] = {"a", "b"} - {first.worker}
        lease = await router.lease(PATH, json.dumps(REQUEST), among=[urls[other]])
        assert (lease.worker, lease.predicted_tokens) == (other, 0)
        lease.end()

        with await router.lease(PATH, REQUEST | {"busy": first.worker}) as refused:
            await forward(session, refused)
            with await refused.retry() as again:
                assert (await forward(session, again))["engine"] == other
                assert await refusal_of(again.retry())

        with await router.lease(PATH, REQUEST | {"model": "org/split"}) as pair:
            assert (pair.worker, pair.prefill_url, booked()) == ("d", urls["p"], 2)

        assert await refusal_of(router.lease(PATH, REQUEST | {"model": "absent"})) == 404
        assert booked() == 0


asyncio.run(main(sys.argv[1]))
