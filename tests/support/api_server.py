"""The test server with the rest of vLLM's routes: stored responses, render, and an echo for any other."""

from dataclasses import replace

from aiohttp import web

from kvbus.plugin import as_chat
from kvbus.sim.answers import ANSWERS
from kvbus.upstream.apis import APIS
from support.serving import Seen, Server


def chat_of(path, body):
    """The chat that the engine makes of a request to this API's path, or to its render route."""
    return as_chat(body, api=ANSWERS[path.removesuffix("/render")].api)


class ApiServer(Server):
    """An integer `fault` applies to all its inference routes. `card` adds to its model's entry in /v1/models.

    Attributes:
        render: None if the render routes are off, or a function from a chat to their answer.
        calls: Each request that was not for completions, chat, /tokenize or discovery, as (method, path, Seen).
        stored: Its responses, by their ids.
        listings: How often /v1/models has been asked.
    """

    def __init__(self, card=None, **options):
        self.render = None
        self.calls = []
        self.stored = {}
        self.listings = 0
        self._card = card or {}
        super().__init__(**options)
        self.routes["/v1/models"] = self._listing

    def paths(self):
        return [path for _, path, _ in self.calls]

    def _listing(self):
        self.listings += 1
        listing = self.simulated.page("/v1/models")
        listing["data"][0] |= self._card
        return listing

    async def _handle(self, request):
        path = request.path
        is_page = request.method == "GET" and not path.startswith("/v1/responses/")
        if is_page or path.endswith("/completions") or path == "/tokenize":
            return await super()._handle(request)
        self.calls.append((request.method, path, seen := Seen(await request.read(), request.headers)))
        if path in ANSWERS:
            return await super()._handle(request)
        if path.endswith("/render"):
            if not self.render:
                raise web.HTTPForbidden
            return web.json_response(self.render(chat_of(path, seen.body)))
        if isinstance(self.fault, int):
            return web.Response(status=self.fault)
        if path.startswith("/v1/responses/") and path not in APIS:
            found = self.stored.get(path.split("/")[3])
            return web.json_response(found, status=200 if found else 404)
        return web.json_response({"served": request.path_qs})

    def _plan_answer(self, path, body):
        if body.get("previous_response_id") in self.stored:
            del body["previous_response_id"]  # the simulated engine itself knows none
        answer = super()._plan_answer(path, body)
        if path == "/v1/responses":
            answer = replace(answer, id=body.get("request_id", answer.id))
            self.stored[answer.id] = {"id": answer.id}
        return answer
