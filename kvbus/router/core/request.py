"""A client's request: which workers can serve it, and the body that each must be sent."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.plugin import Body
from kvbus.router.client.exchange import Payload
from kvbus.router.core import bodies
from kvbus.router.core.apis import LISTED, Api
from kvbus.router.core.bodies import PromptFacts
from kvbus.router.core.errors import InvalidRequest, NotFound, PluginFailed, Unavailable, UnreadableRequest
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.offload import LARGE, Offloader
from kvbus.router.core.parsing import Bytes, parse_json, without_bom
from kvbus.router.core.plugin_guards import (
    GuardedDialect,
    GuardedHandOff,
    adapter_fields,
    dialect_of,
    hand_off_of,
)
from kvbus.router.core.prompts import check_scope
from kvbus.router.core.turns import turn_digests


class ClientRequest:
    """Call `read` and then `resolve` before asking about workers.

    Attributes:
        body: The parsed body. Unless `is_parsed`, its large fields are the client's bytes as `msgspec.Raw`.
        model: The model that it asks for, or None if any worker will do.
        length_listeners: By engine name, what to tell the prompt's length if that engine reports it.
    """

    def __init__(
        self, api: Api, raw: Bytes, fleet: Fleet, engines: Collection[str] = (), path: str = ""
    ) -> None:
        """If only some kinds of engine have the request's route, `engines` names them."""
        self.api, self.raw, self._fleet, self._engines = api, raw, fleet, engines
        self._path = path
        self.body, self.facts, self.is_parsed = api.for_dialect({}), PromptFacts(), True
        self.model: str | None = None
        self.adapter: str | None = None
        self.adapter_id: int | None = None
        self.salt: str | None = None
        self.length_listeners: dict[str, list[Callable[[int], None]]] = {}
        self._fields: dict[str, msgspec.Raw] | None = None
        self._model_in_form: slice | None = None
        self._answers: dict[tuple[str, str], bool] = {}  # of each engine's hand-off

    async def read(self, content_type: str, offloader: Offloader) -> None:
        if not self.api.by_cache and content_type.lower().startswith("multipart/"):
            place = await offloader.run(
                len(self.raw), bodies.find_form_field, self.raw, content_type, "model"
            )
            if place and place.stop - place.start <= bodies.LARGE_FIELD:
                self._model_in_form = place
                self.body = self.api.for_dialect({"model": self.raw[place].decode(errors="replace")})
        elif self.api is LISTED:
            with suppress(UnreadableRequest, InvalidRequest):
                await self._read_json(offloader)
        else:
            self.raw = without_bom(self.raw)
            await self._read_json(offloader)

    def resolve(self) -> None:
        """Work out the model, adapter and salt. The fleet's names decide how `model` is read."""
        named, salt = self.body.get("model"), self.body.get("cache_salt")
        for field, value in (("model", named), ("cache_salt", salt)):
            if not isinstance(value, str | None):
                raise InvalidRequest(f"`{field}` must be a string, of at most 64 KiB")
        self.salt = salt or None
        self.model, self.adapter = self._fleet.split(named) if named else (self._fleet.only_model(), None)
        if self.model is None and self._fleet.workers and self.api is not LISTED:
            raise InvalidRequest("`model` is missing, and there are several; GET /v1/models lists them")
        for field, dialect in adapter_fields(self.api.name).items():
            if self.body.get(field) is not None:
                self._read_adapter(field, dialect)
        check_scope(self.model or "", self.adapter, self.salt)

    def turn_digests(self) -> Sequence[bytes]:
        """Call this before `forget_parsed_prompt`."""
        return turn_digests(self.body) if self.is_parsed else self.facts.turns

    def forget_parsed_prompt(self) -> None:
        """Once it is tokenized, keep only the bytes of a long prompt. Parsed, it can take many times the room."""
        if (
            self.is_parsed
            and len(self.raw) > bodies.LARGE_FIELD
            and self._model_in_form is None
            and self.body
        ):
            self._fields = bodies.split_fields(self.raw)
            self.body, self.is_parsed = self.api.for_dialect(bodies.outline(self._fields)), False

    def dialect(self, engine: str) -> GuardedDialect:
        return dialect_of(engine, self.api.name)

    def capable_workers(self) -> Sequence[FleetWorker]:
        """The workers that could take part in the request, whatever their health. There is at least one."""
        fleet = self._fleet
        workers = list(fleet.workers.values()) if self.model is None else fleet.serving(self.model)
        if not (capable := [worker for worker in workers or fleet.serving("") if worker.description.url]):
            raise Unavailable("the proxy needs a worker with a `url`, and this model has none")
        if self.adapter and not (capable := [w for w in capable if self._model_fields(w) is not None]):
            listed = ", ".join(sorted({name for w in workers for name in w.adapters})[:50])
            raise NotFound(
                f"no worker can be sent the adapter {self.adapter!r:.200} (listed: {listed or 'none'}); load "
                "it, name it in the engine's own way, and install the engine's plugin beside the router",
            )
        if self._engines:
            return [worker for worker in capable if worker.description.engine in self._engines] or capable
        return capable

    @property
    def is_streamed(self) -> bool:
        return self.body.get("stream") is True

    def hand_off_of(self, worker: FleetWorker) -> GuardedHandOff | None:
        return None if worker.description.role == "aggregated" else hand_off_of(worker.description.engine)

    def splits_on(self, worker: FleetWorker) -> bool:
        """Whether this prefill or decode worker can take its leg of the request."""
        is_batch = self.api.by_cache and not (self.facts.is_single or self.facts.token_ids)
        return self.api is not LISTED and not is_batch and self._asks("splits", worker)

    def decodes_alone_on(self, worker: FleetWorker) -> bool:
        """Whether this is a decode worker that can serve the whole request."""
        return worker.description.role == "decode" and self._asks("decodes_alone", worker)

    def adapter_on(self, worker: FleetWorker) -> str | None:
        """The adapter that this worker would use. An adapter with the model's own name may take its place."""
        if self.adapter or not worker.adapters or (name := self._served_name(worker)) not in worker.adapters:
            return self.adapter
        as_adapter = self.dialect(worker.description.engine).call(
            "spell", self.body, name, name, worker.adapters
        )
        return name if as_adapter == self._model_fields(worker) else None

    def body_for(self, worker: FleetWorker, changes: Body | None = None) -> Payload:
        """The body, with the model and adapter as this worker's engine names them, and a hand-off's `changes`."""
        wanted = self._model_fields(worker)
        if wanted is None:  # the adapter was unloaded while the request waited
            raise Unavailable(f"{worker.name} no longer has the adapter; try again")
        # Many of the other routes have no `model`, and some engines refuse a field that they do not know.
        if self.api is LISTED or not (self.api.by_cache or self.body.get("model") or self.adapter):
            wanted, unwanted = {}, []
        else:
            unwanted = [f for f in adapter_fields(self.api.name) if f in self.body and f not in wanted]
        if hand_off := self.hand_off_of(worker):
            changes = {**hand_off.call("cleared", self.body), **(changes or {})}
            wanted = {**wanted, **{field: value for field, value in changes.items() if value is not None}}
            unwanted += [field for field, value in changes.items() if value is None]
        if not unwanted and all(self.body.get(field) == value for field, value in wanted.items()):
            return [self.raw]
        if place := self._model_in_form:
            raw = memoryview(self.raw)
            return [raw[: place.start], str(wanted["model"]).encode(), raw[place.stop :]]
        return bodies.with_fields(self._fields or bodies.split_fields(self.raw), wanted, unwanted)

    def _asks(self, question: str, worker: FleetWorker) -> bool:
        hand_off = self.hand_off_of(worker)
        if not hand_off:
            return False
        if (key := (question, worker.description.engine)) not in self._answers:
            self._answers[key] = bool(hand_off.call(question, self._path, self.body))
        return self._answers[key]

    async def _read_json(self, offloader: Offloader) -> None:
        if len(self.raw) <= LARGE:
            self.body = self.api.for_dialect(parse_json(self.raw, dict[str, Any]))
            self.facts = bodies.facts_of(self.api, self.body)
        else:
            self.facts, places = await offloader.run(len(self.raw), bodies.survey, self.api, self.raw)
            self._fields = {name: msgspec.Raw(memoryview(self.raw)[place]) for name, place in places.items()}
            self.body, self.is_parsed = self.api.for_dialect(bodies.outline(self._fields)), False

    def _served_name(self, worker: FleetWorker) -> str:
        return worker.served_name(self.model or "")

    def _model_fields(self, worker: FleetWorker) -> Body | None:
        """The fields that ask this worker for the model and adapter, or None if it cannot serve them."""
        if self.api is LISTED:
            return {} if not self.adapter or self.adapter in worker.adapters else None
        dialect, model = self.dialect(worker.description.engine), self._served_name(worker)
        fields: Body | None = dialect.call("spell", self.body, model, self.adapter, worker.adapters)
        return fields

    def _read_adapter(self, field: str, dialect: GuardedDialect) -> None:
        try:
            name, number = dialect.call("adapter", self.body[field])
        except PluginFailed:
            raise
        except KvbusError as error:
            raise InvalidRequest(f"`{field}` {error}") from None
        if self.adapter not in (None, name):
            raise InvalidRequest(f"`{field}` names a second adapter; name one")
        self.adapter, self.adapter_id = name, self.adapter_id if number is None else number
