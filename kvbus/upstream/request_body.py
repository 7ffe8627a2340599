"""A request's body: what it asks for, and how it must be worded for each worker."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Self

import msgspec

from kvbus.base.hashing import check_lengths
from kvbus.http.client.exchange import Payload
from kvbus.http.errors import Forbidden, InvalidRequest, Unavailable, UnreadableRequest
from kvbus.plugin import Body, Dialect, HandOff, PrefillWorker
from kvbus.upstream import bodies, hints
from kvbus.upstream.apis import APIS, LISTED, UNCACHED_PATHS, Api, likely_path
from kvbus.upstream.bodies import PromptFacts
from kvbus.upstream.offload import LARGE, Offloader
from kvbus.upstream.parsing import Bytes, parse_json, without_bom
from kvbus.upstream.plugin_calls import (
    adapter_fields,
    dialect_of,
    hand_off_of,
    hints_for,
    media_id_fields,
    stamp_starts,
)
from kvbus.upstream.tenant import Tenant
from kvbus.upstream.turns import Turns, read_turns
from kvbus.upstream.worker import EngineWorker, split_model_name

_NO_FACTS = PromptFacts()


class RequestBody:
    """Call `read` and then `resolve` before asking about workers.

    Attributes:
        fields: The parsed body. Unless `is_parsed`, its large fields are the client's bytes as `msgspec.Raw`.
            It is marked with its API, so that a plugin's `api_of` never has to guess.
        model: The model that it asks for, or None if it names none.
        salt: The cache salt that the engine will get, which for a tenant is not the one in `fields`.
    """

    def __init__(
        self,
        api: Api,
        raw: Bytes = b"",
        path: str = "",
        *,
        tenant: Tenant | None = None,
        may_share_cache: bool = False,
        keeps_hints: bool = False,
        watches_hand_off: bool = False,
    ) -> None:
        """With `may_share_cache`, a worker that would drop the tenant's salt may be used too.

        `watches_hand_off` says that a `HandOffExchange` will run any hand-off, and not a sidecar.
        """
        self.api = api
        self.tenant = tenant
        self._may_share_cache = may_share_cache
        self._keeps_hints = keeps_hints
        self._watches_hand_off = watches_hand_off
        self._media_id_fields = media_id_fields() if tenant and not may_share_cache else ()
        self.raw = raw
        self.path = path
        self.fields = _no_fields(api)
        self.facts = _NO_FACTS
        self.is_parsed = True
        self.model: str | None = None
        self.adapter: str | None = None
        self.adapter_id: int | None = None
        self.salt: str | None = None
        self._is_json = False
        self._raw_fields: dict[str, msgspec.Raw] | None = None
        self._model_in_form: slice | None = None
        self._keeps_salt: dict[tuple[str, str], bool] = {}  # by engine and release
        self._splits: dict[str, bool] = {}  # by engine
        self._decodes_alone: dict[str, bool] = {}

    @classmethod
    def from_json(cls, fields: Body, worker: EngineWorker) -> Self:
        """A request that came with no path, read and resolved as a router with only this worker would."""
        path = likely_path(fields)
        body = cls(APIS[path], msgspec.json.encode(fields), path)
        body._take_parsed(fields)
        body.resolve(*worker.known_names)
        body.model = body.model or worker.model
        return body

    @property
    def is_streamed(self) -> bool:
        return self.fields.get("stream") is True

    async def read(self, content_type: str, offloader: Offloader) -> None:
        if not self.api.by_cache and content_type.lower().startswith("multipart/"):
            place = await offloader.run(
                len(self.raw), bodies.find_form_field, self.raw, content_type, "model"
            )
            if place and place.stop - place.start <= bodies.LARGE_FIELD:
                self._model_in_form = place
                self.fields = self.api.for_dialect({"model": self.raw[place].decode(errors="replace")})
        elif self.api is LISTED:
            with suppress(UnreadableRequest, InvalidRequest):
                await self._read_json(offloader)
        else:
            self.raw = without_bom(self.raw)
            await self._read_json(offloader)

    def resolve(self, models: Collection[str], adapters: Mapping[str, str]) -> None:
        """Work out the model, adapter and salt. The arguments are those of `split_model_name`."""
        named = self._text_field("model")
        self.read_salt()
        self.model, self.adapter = split_model_name(named, models, adapters) if named else (None, None)
        for field, dialect in adapter_fields(self.api.name).items():
            if self.fields.get(field) is not None:
                self._read_adapter(field, dialect)
        check_scope(self.model or "", self.adapter, None)

    def read_salt(self) -> None:
        """Work out the salt alone, which is all that a request to a named worker needs."""
        given = self._text_field("cache_salt")
        check_scope("", None, given)
        self.salt = self.tenant.salt(given) if self.tenant else given
        if field := self.facts.media_id_field:
            raise Forbidden(
                f"a media item's `{field}` names it in a cache that all tenants share; leave that out"
            )

    @cached_property
    def turns(self) -> Turns:
        """Read this before `forget_parsed_prompt`."""
        if self.is_parsed and not self.facts.token_ids:
            return read_turns(self.fields, stamp_starts(self.api.name))
        return self.facts.turns

    async def excerpt(self, raw: bytes, offloader: Offloader) -> Self:
        """A request for the same model, adapter and tenant, whose JSON has a part of this one's prompt."""
        part = type(self)(self.api, raw, self.path, tenant=self.tenant, may_share_cache=self._may_share_cache)
        await part.read("application/json", offloader)
        part.model = self.model
        part.adapter = self.adapter
        part.salt = self.salt
        return part

    def forget_parsed_prompt(self) -> None:
        """Once it is tokenized, keep only the bytes of a long prompt. Parsed, it can take many times the room."""
        if self.is_parsed and len(self.raw) > bodies.LARGE_FIELD and self._is_json:
            self._take_outline(bodies.split_fields(self.raw))

    def forget_prompt(self) -> None:
        """Keep only the API, model and adapter, so that a long response does not hold the prompt in memory."""
        self.raw = b""
        self.fields = _no_fields(self.api)
        self.facts = _NO_FACTS
        self.turns = _NO_FACTS.turns
        self._raw_fields = self.salt = None

    def dialect(self, engine: str) -> Dialect:
        return dialect_of(engine, self.api.name)

    def can_be_sent_to(self, worker: EngineWorker) -> bool:
        """Whether this worker of the model can be asked for the adapter, if there is one."""
        return not self.adapter or self._model_fields(worker) is not None

    def stays_private_on(self, worker: EngineWorker) -> bool:
        """Whether no other tenant could find the prompt in this worker's cache, or the operator allows that."""
        if not self.tenant or self._may_share_cache or self._uses_no_cache_on(worker):
            return True
        return self._takes_salt(worker)

    def reads_cache_on(self, worker: EngineWorker) -> bool:
        """Whether the hit follows from the prompt's tokens, adapter and salt."""
        if self._keeps_hints and hints.removal_of(hints_for(worker.engine, worker.hints), self.fields):
            return False
        if self.tenant and not self._takes_salt(worker):
            return False
        return self.dialect(worker.engine).reads_cache(self.fields)

    def hint_headers_for(self, worker: EngineWorker) -> Sequence[str]:
        """The client's headers that this worker must not get."""
        hand_off = hand_off_of(worker.engine)
        return hand_off.headers if hand_off and self._drops_hints_for(worker) else ()

    def splits_on(self, worker: EngineWorker) -> bool:
        """Whether this is a prefill or decode worker that can take its leg of the request."""
        is_batch = self.api.by_cache and not (self.facts.is_single or self.facts.token_ids)
        if self.api is LISTED or is_batch or not (hand_off := hand_off_for(worker)):
            return False
        if worker.engine not in self._splits:
            self._splits[worker.engine] = hand_off.splits(self.path, self.fields)
        return self._splits[worker.engine] and not self.may_be_read_late_on(worker)

    def may_be_read_late_on(self, worker: EngineWorker) -> bool:
        """Whether a hand-off through this worker could end in a read of blocks that now hold another prompt."""
        # Only a stream shows when the decode worker has taken the prompt, and only to the one who sent it.
        if (self.is_streamed and self._watches_hand_off) or not (hand_off := hand_off_for(worker)):
            return False
        has_lease = hand_off.lease_seconds(PrefillWorker(worker.url, None, worker.hand_off))
        return bool(has_lease) and not hand_off.declines_late_reads(worker.release)

    def decodes_alone_on(self, worker: EngineWorker) -> bool:
        """Whether this is a decode worker that can serve the whole request."""
        if worker.role != "decode" or not (hand_off := hand_off_for(worker)):
            return False
        if worker.engine not in self._decodes_alone:
            self._decodes_alone[worker.engine] = hand_off.decodes_alone(self.path, self.fields)
        return self._decodes_alone[worker.engine]

    def adapter_on(self, worker: EngineWorker) -> str | None:
        """The adapter that this worker would use. An adapter with the model's own name may take its place."""
        if (
            self.adapter
            or not worker.adapters
            or (name := worker.served_name(self.model)) not in worker.adapters
        ):
            return self.adapter
        as_adapter = self.dialect(worker.engine).spell(self.fields, name, name, worker.adapters)
        return name if as_adapter == self._model_fields(worker) else None

    def for_worker(self, worker: EngineWorker, changes: Body | None = None) -> Payload:
        """The body as this worker should get it, with a hand-off's `changes`.

        It names the model and adapter in the engine's own way, has the tenant's salt, and has no client's hints.
        """
        wanted = self._model_fields(worker)
        if wanted is None:  # the adapter was unloaded while the request waited
            raise Unavailable(f"{worker.name} no longer has the adapter; try again")
        unwanted: list[str] = []
        # Many of the other routes have no `model`, and some engines refuse a field that they do not know.
        if self.api is LISTED or not (self.api.by_cache or self.fields.get("model") or self.adapter):
            wanted = {}
        else:
            unwanted += [f for f in adapter_fields(self.api.name) if f in self.fields and f not in wanted]
        if changes := {**self._hint_removal(worker), **self._tenants_fields(worker), **(changes or {})}:
            wanted = {**wanted, **{field: value for field, value in changes.items() if value is not None}}
            unwanted += [field for field, value in changes.items() if value is None]
        if not unwanted and all(self.fields.get(field) == value for field, value in wanted.items()):
            return [self.raw]
        if place := self._model_in_form:
            raw = memoryview(self.raw)
            return [raw[: place.start], str(wanted["model"]).encode(), raw[place.stop :]]
        return bodies.with_fields(self._raw_fields or bodies.split_fields(self.raw), wanted, unwanted)

    async def _read_json(self, offloader: Offloader) -> None:
        if len(self.raw) <= LARGE:
            self._take_parsed(parse_json(self.raw, dict[str, Any]))
        else:
            self.facts, places = await offloader.run(
                len(self.raw),
                bodies.survey,
                self.api,
                self.raw,
                self._media_id_fields,
                stamp_starts(self.api.name),
            )
            self._take_outline({name: msgspec.Raw(memoryview(self.raw)[at]) for name, at in places.items()})

    def _take_parsed(self, fields: Body) -> None:
        self.fields = self.api.for_dialect(fields)
        self.facts = bodies.facts_of(self.api, fields, self._media_id_fields)
        self._is_json = True

    def _take_outline(self, raw_fields: dict[str, msgspec.Raw]) -> None:
        self._raw_fields = raw_fields
        self.fields = self.api.for_dialect(bodies.outline(raw_fields))
        self.is_parsed = False
        self._is_json = True

    def _text_field(self, name: str) -> str | None:
        if not isinstance(value := self.fields.get(name), str | None):
            raise InvalidRequest(f"`{name}` must be a string, of at most 64 KiB")
        return value or None

    def _drops_hints_for(self, worker: EngineWorker) -> bool:
        return (
            not self._keeps_hints or worker.role != "aggregated"
        )  # they would upset the router's own hand-off

    def _hint_removal(self, worker: EngineWorker) -> Body:
        if not self._drops_hints_for(worker):
            return {}
        changes = hints.removal_of(hints_for(worker.engine, worker.hints), self.fields)
        hand_off = hand_off_of(worker.engine)
        return {**changes, **hand_off.cleared(self.fields)} if hand_off else changes

    def _uses_no_cache_on(self, worker: EngineWorker) -> bool:
        return self.path in UNCACHED_PATHS or self.path in self.dialect(worker.engine).uncached_routes

    def _takes_salt(self, worker: EngineWorker) -> bool:
        if (key := (worker.engine, worker.release)) not in self._keeps_salt:
            dialect = self.dialect(worker.engine)
            self._keeps_salt[key] = self._is_json and dialect.keeps_salt(
                self.path, self.fields, worker.release
            )
        return self._keeps_salt[key]

    def _tenants_fields(self, worker: EngineWorker) -> Body:
        if not self.tenant:
            return {}
        if not self.stays_private_on(worker):  # its engine has changed while the request waited
            raise Unavailable(f"{worker.name} would no longer keep the tenant's cache salt; try again")
        fields = {}
        # A client's own salt is replaced on every route, or it could name the one that another tenant is given.
        if self.fields.get("cache_salt") or self._takes_salt(worker):
            fields["cache_salt"] = self.salt
        if self.api.name == "responses" and (id_field := self.dialect(worker.engine).response_id_field):
            fields[id_field] = self.tenant.new_response_id()
        return fields

    def _model_fields(self, worker: EngineWorker) -> Body | None:
        """The fields that ask this worker for the model and adapter, or None if it cannot serve them."""
        if self.api is LISTED:
            return {} if not self.adapter or self.adapter in worker.adapters else None
        dialect = self.dialect(worker.engine)
        if self.adapter and self.path in dialect.routes_without_adapters:
            return None
        return dialect.spell(self.fields, worker.served_name(self.model), self.adapter, worker.adapters)

    def _read_adapter(self, field: str, dialect: Dialect) -> None:
        try:
            name, number = dialect.adapter(self.fields[field])
        except InvalidRequest as error:
            raise InvalidRequest(f"`{field}` {error}") from None
        if self.adapter not in (None, name):
            raise InvalidRequest(f"`{field}` names a second adapter; name one")
        self.adapter = name
        if number is not None:
            self.adapter_id = number


@cache
def _no_fields(api: Api) -> Body:
    """Thousands of open streams share this."""
    return api.for_dialect({})


def hand_off_for(worker: EngineWorker) -> HandOff | None:
    """The hand-off in which this worker takes part, if it is a prefill or decode worker."""
    return None if worker.role == "aggregated" else hand_off_of(worker.engine)


def check_scope(model: str, adapter: str | None, salt: str | None) -> None:
    """Refuse a name or a salt that is too long to hash."""
    try:
        check_lengths(model, adapter, salt)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
