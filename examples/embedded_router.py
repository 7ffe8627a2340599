"""A router of your own, on the library: python examples/embedded_router.py BUS PORT

It serves /v1/completions for prompts that are token ids, and does not stream.
"""

import sys
import time
import uuid

import aiohttp
from aiohttp import web

import kvbus
from kvbus.selection import NoWorker, Request, Selector, Worker


async def serve(bus: str) -> web.Application:
    index, selector, session = kvbus.connect(bus), Selector(), aiohttp.ClientSession()
    await index.wait_ready_async(timeout=30)

    async def complete(request: web.Request) -> web.Response:
        body = await request.json()
        tokens, model, salt = body["prompt"], body["model"], body.get("cache_salt")
        # With hundreds of workers, do this on a timer instead.
        workers = {
            name: status
            for name, status in index.workers().items()
            if status.url and status.state == "live" and model in status.aliases
        }
        selector.set_workers(Worker(name, w.instance, w.role, w.accuracy) for name, w in workers.items())

        asked = Request(uuid.uuid4().hex, len(tokens), index.match_by_tier(tokens, model, salt=salt))
        try:
            choice = selector.reserve(asked, time.monotonic())
        except NoWorker as error:
            return web.json_response({"error": str(error)}, status=503)
        worker = workers[choice.worker]
        try:
            async with session.post(
                f"{worker.url}/v1/completions", json=body, headers=worker.headers
            ) as reply:
                return web.Response(
                    body=await reply.read(), status=reply.status, content_type=reply.content_type
                )
        finally:
            selector.release(asked.id, time.monotonic())

    async def close(_: web.Application) -> None:
        await session.close()
        index.close()

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    app.on_cleanup.append(close)
    return app


if __name__ == "__main__":
    web.run_app(serve(sys.argv[1]), host="127.0.0.1", port=int(sys.argv[2]))
