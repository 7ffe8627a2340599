"""Selection over HTTP, for a router or gateway that forwards requests itself."""

from uuid import uuid4

from kvbus.http.errors import NotFound
from kvbus.http.server.messages import Response, json_response
from kvbus.router.api.prompts import prompt_of
from kvbus.router.api.shapes import Reserve, Select, Selection, Status
from kvbus.router.context import RequestContext, Reservation
from kvbus.router.core import RouterCore
from kvbus.router.server.routes import Call, Route, read_json
from kvbus.selection import Choice


class ReservationRoutes:
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self.routes = [
            Route("POST", "/select", self.select, Select, Selection),
            Route("POST", "/reservations", self.reserve, Reserve, Selection, 201),
            Route("POST", "/reservations/{id}/prefill_complete", self.prefill_complete, gives=Status),
            Route("DELETE", "/reservations/{id}", self.release, gives=Status),
        ]

    async def select(self, call: Call) -> Response:
        """Choose a worker, and book nothing."""
        choice = await self._core.director.select(self._context(call, read_json(call, Select), booking_id=""))
        return json_response(self._selection(choice))

    async def reserve(self, call: Call) -> Response:
        """Choose a worker and book the load, until it is released or expires."""
        asked = read_json(call, Reserve)
        context = self._context(call, asked, booking_id=asked.id or uuid4().hex, worker=asked.worker)
        context.fairness_id = asked.tenant
        context.assigned_priority = asked.priority
        return json_response(self._selection(await self._core.director.reserve(context)), 201)

    async def prefill_complete(self, call: Call) -> Response:
        """The first token has come. Each call also starts the reservation's lifetime again."""
        return _confirm(self._core.dispatcher.prefill_complete(call.request.parameters["id"]))

    async def release(self, call: Call) -> Response:
        """The request has ended."""
        return _confirm(self._core.dispatcher.release(call.request.parameters["id"]))

    def _context(
        self, call: Call, asked: Select, *, booking_id: str, worker: str | None = None
    ) -> RequestContext:
        reservation = Reservation(prompt_of(asked, self._core.tenants), asked.lora_name, asked.role, worker)
        return RequestContext(route=call.request.path, booking_id=booking_id, reservation=reservation)

    def _selection(self, choice: Choice) -> Selection:
        worker = self._core.fleet.workers[choice.worker]
        return Selection(
            worker=choice.worker,
            url=worker.description.url,
            headers=dict(worker.headers),
            cached_tokens=choice.cached_tokens,
            prefill_tokens=choice.prefill_tokens,
            id=choice.request or None,
        )


def _confirm(known: bool) -> Response:
    if not known:
        raise NotFound("there is no such reservation; it was released, or has expired")
    return json_response(Status())
