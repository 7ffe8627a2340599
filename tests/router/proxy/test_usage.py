"""Streams whose clients have not asked for usage."""

import re
import socket

import aiohttp
import msgspec

import kvbus
from harness.waiting import PATIENCE, until, until_async
from support.rig import MODEL

BODIES = {
    "/v1/completions": {"prompt": "a prompt that is long enough to fill some blocks"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "What is a river? " * 4}]},
}


def without_ids(stream):
    return re.sub(rb'"id":"[^"]*"|"created":\d+', b"", stream)


async def test_the_hit_is_seen_and_the_client_gets_what_the_engine_would_have_sent(front, server):
    engine = server()
    router = front([engine])
    async with (
        aiohttp.ClientSession() as session,
        kvbus.Router(router.bus, tokenize_timeout=PATIENCE) as library,
    ):
        await until_async(lambda: library.index.workers())
        for path, prompt in BODIES.items():
            body = {"model": MODEL, "stream": True} | prompt
            async with session.post(engine.url + path, json=body) as reply:
                direct = without_ids(await reply.read())
            assert b"usage" not in direct
            assert without_ids(router.post(path, **body).raw) == direct
            assert without_ids(over_http_1_0(router.port, path, body)) == direct

            with await library.lease(path, body, relayed=True) as lease:
                async with session.post(lease.url + path, data=lease.body, headers=lease.headers) as reply:
                    lease.responded(reply.status)
                    got = [part async for part in lease.relay(reply.content.iter_chunked(50))]
            assert without_ids(b"".join(got)) == direct
            assert b'"usage"' in router.post(path, **body, stream_options={"include_usage": True}).raw
        assert library.metrics.get_sample_value("kvbus_router_reported_tokens_total", {"worker": engine.name})
    until(lambda: router.metric("comparisons_total") == 3 * len(BODIES))


def over_http_1_0(port, path, body):
    data = msgspec.json.encode(body)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as link, link.makefile("rb") as reply:
        link.sendall(b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(data), data))
        return reply.read().partition(b"\r\n\r\n")[2]
