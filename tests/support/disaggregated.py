"""Stand-ins for each engine's prefill and decode workers. They follow its exchange, and keep score of misuse."""

import asyncio
import hmac
import json
import time
from itertools import count

from aiohttp import web

from harness.waiting import PATIENCE
from kvbus.sim.answers import ANSWERS
from kvbus.sim.tokenizer import prompt_tokens
from support.rig import MODEL
from support.serving import Server

_numbers = count()


class Fabric:
    """What the workers of a fleet share.

    Attributes:
        pinned: The prompts that prefill workers keep for a decode worker, by the hand-off's id.
        pulls: For each hand-off that a decode worker has acted on, whether it got its own prompt.
    """

    def __init__(self, lease_seconds=30):
        self.lease_seconds, self.pinned, self.pulls = lease_seconds, {}, []

    def pin(self, key, tokens):
        self.pinned[key] = tokens, time.monotonic() + self.lease_seconds

    def pull(self, key, tokens):
        held, until = self.pinned.pop(key, (None, 0))
        self.pulls.append(held == tokens and time.monotonic() < until)


class _Worker(Server):
    """Attributes:
    open_requests: How many requests it is still working on. A closed connection ends one.
    on_prefill: Called when it has computed a prompt for another worker, before it answers.
    """

    def __init__(self, fabric, role, **options):
        self.fabric, self.role, self.open_requests, self.on_prefill = fabric, role, 0, lambda: None
        super().__init__(**options)

    def freeze(self, until):
        """Stop its whole server, as SIGSTOP would, until this event is set."""
        self._loop.call_soon_threadsafe(until.wait, PATIENCE)

    async def _complete(self, request):
        self.open_requests += 1
        try:
            return await super()._complete(request)
        finally:
            self.open_requests -= 1

    def _tokens(self, request, body):
        return prompt_tokens(self.model.tokenizer, ANSWERS[request.path].api, body)

    async def _prefill(self, request, body, key, answer_with):
        await self._suffer(request, "")
        if isinstance(self.fault, int):
            return web.Response(status=self.fault, text="the prefill worker's own words")
        if body.get("stream") or "stream_options" in body:
            raise web.HTTPBadRequest
        tokens = self._tokens(request, body)
        cached = await self._compute(body | {"prompt": tokens}, self.simulated.choose_rank(request, body))
        self.fabric.pin(key, tokens)
        self.on_prefill()
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": cached}}
        text = json.dumps({"usage": usage} | await answer_with(tokens)).encode()
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        await response.write(text[:9])
        await self._suffer(request, "_midway")
        await response.write(text[9:])
        return response


class Vllm(_Worker):
    engine = "vllm"

    @property
    def argument(self):
        return f"vllm={self.url},role={self.role},kv_lease_duration={self.fabric.lease_seconds}"

    async def _after_chunk(self, request, chunk):
        """A stream of the Responses API opens before the engine's core has the request."""
        if not chunk.startswith(b"event: response.created"):
            return await super()._after_chunk(request, chunk)
        await self._suffer(request, "_after_opening")
        body = await request.json()
        if given := body.get("kv_transfer_params"):
            self.fabric.pull(given["id"], self._tokens(request, body))
        return None

    async def _answer(self, request, body):
        given = body.get("kv_transfer_params") or {}
        if "input" in body and body.get("stream"):
            return await super()._answer(request, body)
        if given.get("do_remote_decode"):
            if body["max_output_tokens" if "input" in body else "max_tokens"] != 1:
                raise web.HTTPBadRequest

            async def answer_with(_):
                return {"kv_transfer_params": {"id": key, "blocks": [[2**63 + 1]], "later": None, "at": 0.1}}

            return await self._prefill(request, body, key := next(_numbers), answer_with)
        if given:
            await self._suffer(request, "")
            if not isinstance(self.fault, int):
                self.fabric.pull(given["id"], tokens := self._tokens(request, body))
                # So that it reports the whole prompt as a hit.
                await self._compute(body | {"prompt": tokens}, self.simulated.ranks[0])
        return await super()._answer(request, body)


class Sglang(_Worker):
    """Each leg waits for the other, and a request with no room is refused."""

    engine = "sglang"

    def __init__(self, fabric, role):
        info = {
            "served_model_name": MODEL,
            "disaggregation_mode": role,
            "disaggregation_bootstrap_port": 9123,
        }
        super().__init__(fabric, role, routes={"/server_info": info}, prefix_caching=False)
        events = {"publisher": "zmq", "endpoint": self.ranks[0].events.replace("127.0.0.1", "*")}
        info |= {"kv_events_config": events, "disable_radix_cache": role == "decode"}
        self.argument = f"sglang={self.url}"

    async def _answer(self, request, body):
        if (body.get("bootstrap_host"), body.get("bootstrap_port")) != ("127.0.0.1", 9123):
            raise web.HTTPBadRequest
        room = body["bootstrap_room"]
        if self.role == "prefill":

            async def answer_with(_):
                while room in self.fabric.pinned:
                    await asyncio.sleep(0.001)
                return {}

            return await self._prefill(request, body, room, answer_with)
        await self._suffer(request, "")
        if not isinstance(self.fault, int):
            while room not in self.fabric.pinned:
                await asyncio.sleep(0.001)
            self.fabric.pull(room, self._tokens(request, body))
        return await super()._answer(request, body)


class Trtllm(_Worker):
    """`finish_reason` is what it gives a prefill. With a `key`, it wants hand-offs signed."""

    engine = "trtllm"

    def __init__(self, fabric, role):
        self.finish_reason, self.key = "length", None
        super().__init__(fabric, role, routes={"/kv_cache_events": []})
        self.argument = f"trtllm={self.url},role={role}"

    async def _answer(self, request, body):
        given = body.get("disaggregated_params") or {}
        if given.get("request_type") == "context_only":

            async def answer_with(tokens):
                offered = given | {"encoded_opaque_state": "AAE=", "ctx_usage": None, "first_gen_tokens": [5]}
                said = {"message": {"content": "one"}} if "messages" in body else {"text": "one"}
                choice = {"index": 0, "finish_reason": self.finish_reason, "disaggregated_params": offered}
                return {"choices": [choice | said], "prompt_token_ids": tokens}

            return await self._prefill(request, body, given["disagg_request_id"], answer_with)
        if given:
            signed = b'{"ctx_info_endpoint":null,"encoded_opaque_state":"AAE="}'
            signature = self.key and f"sha256={hmac.new(self.key, signed, 'sha256').hexdigest()}"
            is_complete = given["request_type"] == "generation_only" and given["ctx_usage"]
            if not is_complete or request.headers.get("x-trtllm-disagg-auth") != signature:
                raise web.HTTPBadRequest
            await self._suffer(request, "")
            if not isinstance(self.fault, int):
                self.fabric.pull(given["disagg_request_id"], body.get("prompt_token_ids") or body["prompt"])
        return await super()._answer(request, body)
