"""Selection over HTTP, for a router or gateway that forwards requests itself."""

from uuid import uuid4

from kvbus.router.api.prompts import prompt_of
from kvbus.router.api.shapes import Reserve, Select, Selection, Status
from kvbus.router.core.dispatch import RoutingJob
from kvbus.router.core.errors import NotFound
from kvbus.router.core.router import RouterCore
from kvbus.router.server.messages import Request, Response
from kvbus.router.server.routes import Route, json_response, read_json
from kvbus.selection import Choice


class ReservationRoutes:
    def __init__(self, core: RouterCore) -> None:
        self._core, self._dispatcher = core, core.dispatcher
        self.routes = [
            Route("POST", "/select", self.select, Select, Selection),
            Route("POST", "/reservations", self.reserve, Reserve, Selection, 201),
            Route("POST", "/reservations/{id}/prefill_complete", self.prefill_complete, gives=Status),
            Route("DELETE", "/reservations/{id}", self.release, gives=Status),
        ]

    async def select(self, request: Request) -> Response:
        """Choose a worker, and book nothing."""
        job = await self._job(read_json(request, Select), "")
        return json_response(self._selection(self._dispatcher.select(job)))

    async def reserve(self, request: Request) -> Response:
        """Choose a worker and book the load, until it is released or expires."""
        asked = read_json(request, Reserve)
        job = await self._job(asked, asked.id or uuid4().hex)
        if asked.worker is not None and asked.worker not in self._core.fleet.workers:
            raise NotFound(f"there is no `worker` {asked.worker!r:.200}; GET /workers lists them")
        choice = await self._dispatcher.reserve(job, asked.worker)
        return json_response(self._selection(choice), 201)

    async def prefill_complete(self, request: Request) -> Response:
        """The first token has come. Each call also starts the reservation's lifetime again."""
        return _confirm(self._dispatcher.prefill_complete(request.parameters["id"]))

    async def release(self, request: Request) -> Response:
        """The request has ended."""
        return _confirm(self._dispatcher.release(request.parameters["id"]))

    async def _job(self, asked: Select, request_id: str) -> RoutingJob:
        return await self._core.job_for_prompt(request_id, prompt_of(asked), asked.lora_name, asked.role)

    def _selection(self, choice: Choice) -> Selection:
        worker = self._core.fleet.workers[choice.worker]
        figures = choice.cached_tokens, choice.prefill_tokens
        return Selection(
            choice.worker, worker.description.url, dict(worker.headers), *figures, choice.request or None
        )


def _confirm(known: bool) -> Response:
    if not known:
        raise NotFound("there is no such reservation; it was released, or has expired")
    return json_response(Status())
