"""The stand-in engine with the rest of vLLM's routes: Responses, Messages, render, and an echo for any other."""

import json
from itertools import count

from aiohttp import web

from support.rig import MODEL
from support.serving import Seen, Server, tokenize

_response_numbers = count()


def chat_of(path, body):
    """The chat that the engine makes of a request. It knows only plain text."""
    if "/chat/" in path:
        return body
    system = body.get("system") or body.get("instructions")
    turns = body["messages"] if "messages" in path else body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    return {
        "model": MODEL,
        "messages": [*([{"role": "system", "content": system}] if system else []), *turns],
    }


class ApiServer(Server):
    """An integer `fault` applies to all its inference routes.

    Attributes:
        render: None if the render routes are off, or a function from a chat to their answer.
        calls: Each request that was not for completions, chat, /tokenize or discovery, as (method, path, Seen).
        adapters: A list that a test may change, as an operator would load and unload them.
        listings: How often /v1/models has been asked.
    """

    def __init__(self, adapters=(), card=None, **options):
        self.adapters, self.render, self.calls, self.stored, self.listings = list(adapters), None, [], {}, 0
        self._card = {"id": MODEL} | (card or {})
        super().__init__(adapters=self.adapters, **options)
        self.routes["/v1/models"] = self._listing

    def paths(self):
        return [path for _, path, _ in self.calls]

    def _listing(self):
        self.listings += 1
        return {"data": [self._card, *({"id": name, "parent": MODEL} for name in self.adapters)]}

    async def _answer(self, request, body):
        if body["model"] not in (MODEL, *self.adapters):
            return web.json_response({"error": "no such model"}, status=404)
        return await super()._answer(request, body)

    async def _other(self, request):
        path = request.path
        if request.method == "GET" and not path.startswith("/v1/responses/"):
            return await super()._other(request)
        self.calls.append((request.method, path, seen := Seen(await request.read(), request.headers)))
        if path.endswith("/render"):
            if not self.render:
                raise web.HTTPForbidden
            return web.json_response(self.render(chat_of(path, seen.body)))
        if isinstance(self.fault, int):
            return web.Response(status=self.fault)
        if path in ("/v1/messages", "/v1/responses"):
            return await self._generate(request, seen.body)
        if path.startswith("/v1/responses/"):
            found = self.stored.get(path.split("/")[3])
            return web.json_response(found, status=200 if found else 404)
        return web.json_response({"served": request.path_qs})

    async def _generate(self, request, body):
        if (earlier := body.get("previous_response_id")) and earlier not in self.stored:
            raise web.HTTPNotFound
        tokens = tokenize(chat_of(request.path, body))
        cached = self.cache(tokens, body, 0)
        if request.path == "/v1/messages":
            usage = {"input_tokens": len(tokens) - cached, "cache_read_input_tokens": cached}
            whole = {"id": "msg", "type": "message", "role": "assistant", "model": MODEL, "content": []}
            whole["usage"] = usage | {"output_tokens": 0}
            end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}}
            events = {"message_start": {"message": whole}, "message_delta": end, "message_stop": {}}
        else:
            usage = {"input_tokens": len(tokens), "input_tokens_details": {"cached_tokens": cached}}
            start = {"id": f"resp_{next(_response_numbers)}", "object": "response", "output": []}
            self.stored[start["id"]] = whole = start | {"usage": usage}
            events = {"response.created": {"response": start}, "response.completed": {"response": whole}}
        if not body.get("stream"):
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for name, event in events.items():
            await response.write(f"event: {name}\ndata: {json.dumps({'type': name} | event)}\n\n".encode())
        return response
