"""A proxy of your own, on `kvbus.Router`: python examples/embedded_router.py BUS PORT"""

import sys
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

import kvbus

ROUTER, SESSION = web.AppKey("router", kvbus.Router), web.AppKey("session", aiohttp.ClientSession)


async def forward(request: web.Request) -> web.StreamResponse:
    try:
        body = await request.read()
        lease = await request.app[ROUTER].lease(request.path, body, request.headers, relayed=True)
        while True:
            with lease:
                try:
                    return await relay(request, lease)
                except aiohttp.ClientConnectorError:
                    lease = await lease.retry(unreachable=True)
    except kvbus.Refused as error:
        return web.json_response({"error": {"message": str(error)}}, status=error.status)


async def relay(request: web.Request, lease: kvbus.Lease) -> web.StreamResponse:
    async with request.app[SESSION].post(
        lease.url + request.path, data=lease.body, headers=lease.headers
    ) as reply:
        lease.responded(reply.status)
        response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
        await response.prepare(request)
        async for chunk in lease.relay(reply.content.iter_any()):
            await response.write(chunk)
    return response


async def connections(app: web.Application) -> AsyncIterator[None]:
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(sock_read=600)}
    async with kvbus.Router(sys.argv[1]) as app[ROUTER], aiohttp.ClientSession(**unlimited) as app[SESSION]:
        await app[ROUTER].index.wait_ready_async(timeout=30)
        yield


if __name__ == "__main__":
    app = web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(connections)
    app.router.add_post("/v1/{api:.+}", forward)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), handler_cancellation=True)
