"""Selection over HTTP, for a router or gateway that forwards requests itself."""

from collections.abc import Sequence
from uuid import uuid4

from aiohttp import web

from kvbus.router import wire
from kvbus.router.dispatch import Dispatcher, Job
from kvbus.router.fleet import Member
from kvbus.router.prompts import prompt_of
from kvbus.router.shapes import Reserve, Select, Selection, Status
from kvbus.router.watch import Watch
from kvbus.router.wire import Refusal, Route
from kvbus.selection import Choice


class Reservations:
    def __init__(self, watch: Watch, dispatcher: Dispatcher, secret: bytes) -> None:
        self._watch, self._dispatcher, self._secret = watch, dispatcher, secret
        self.routes = [
            Route("POST", "/select", self.select, Select, Selection),
            Route("POST", "/reservations", self.reserve, Reserve, Selection, 201),
            Route("POST", "/reservations/{id}/prefill_complete", self.prefill_complete, gives=Status),
            Route("DELETE", "/reservations/{id}", self.release, gives=Status),
        ]

    async def select(self, request: web.Request) -> web.Response:
        """Choose a worker, and book nothing."""
        job = self._job(await wire.read(request, Select), "")
        return wire.answer(self._selection(self._dispatcher.select(job)))

    async def reserve(self, request: web.Request) -> web.Response:
        """Choose a worker and book the load, until it is released or expires."""
        asked = await wire.read(request, Reserve)
        job = self._job(asked, asked.id or uuid4().hex)
        if asked.worker is not None and asked.worker not in self._watch.fleet.members:
            raise Refusal(404, f"there is no `worker` {asked.worker!r:.200}; GET /workers lists them")
        choice = await self._dispatcher.reserve(job, asked.worker)
        return wire.answer(self._selection(choice), 201)

    async def prefill_complete(self, request: web.Request) -> web.Response:
        """The first token has come. Each call also starts the reservation's lifetime again."""
        return _done(self._dispatcher.prefill_complete(request.match_info["id"]))

    async def release(self, request: web.Request) -> web.Response:
        """The request has ended."""
        return _done(self._dispatcher.release(request.match_info["id"]))

    def _job(self, asked: Select, name: str) -> Job:
        prompt, adapter = prompt_of(asked), asked.lora_name
        scope = self._watch.serving(prompt.model)[0].description.model

        def workers() -> Sequence[Member]:
            members = self._watch.fleet.serving(prompt.model)
            # The adapters of an engine with no URL were never discovered.
            able = [
                m
                for m in members
                if not adapter or adapter in m.description.adapters or not m.description.url
            ]
            if not able:
                raise Refusal(404, f"no worker has the `lora_name` {adapter!r:.200}; see GET /workers")
            return [member for member in able if member.healthy]

        hashes = prompt.hashes(self._dispatcher.selector.settings.hash_tokens, scope, self._secret)
        return Job(name, workers, lambda: prompt.match(self._watch.index), prompt.length, hashes, asked.role)

    def _selection(self, choice: Choice) -> Selection:
        worker = self._watch.fleet.members[choice.worker].description
        figures = choice.cached_tokens, choice.prefill_tokens
        return Selection(choice.worker, worker.url, worker.headers, *figures, choice.request or None)


def _done(known: bool) -> web.Response:
    if not known:
        raise Refusal(404, "there is no such reservation; it was released, or has expired")
    return wire.answer(Status())
