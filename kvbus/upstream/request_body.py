"""A request's body: what it asks for, and how it must be worded for each worker."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Self

import msgspec

from kvbus.base.hashing import check_lengths
from kvbus.http.client.exchange import Payload
from kvbus.http.errors import Forbidden, InvalidRequest, Unavailable, UnreadableRequest
from kvbus.plugin import Body, Dialect
from kvbus.upstream import bodies, hints
from kvbus.upstream.apis import APIS, LISTED, Api, likely_path
from kvbus.upstream.bodies import PromptFacts
from kvbus.upstream.offload import LARGE, Offloader
from kvbus.upstream.parsing import Bytes, parse_request, parsed_size, without_bom
from kvbus.upstream.plugin_calls import (
    adapter_fields,
    dialect_of,
    hand_off_of,
    hints_for,
    stamp_starts,
)
from kvbus.upstream.priority import USUAL
from kvbus.upstream.tenant_rules import TenantRules
from kvbus.upstream.turns import Turns, read_turns
from kvbus.upstream.worker import EngineWorker, split_model_name

_NO_FACTS = PromptFacts()
# A prompt that takes over this many times its bytes when parsed is parsed again each time that it is needed.
_MOST_SWELLING = 4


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
        tenant_rules: TenantRules | None = None,
        keeps_hints: bool = False,
    ) -> None:
        self.api = api
        self.tenant_rules = tenant_rules
        self._keeps_hints = keeps_hints
        self._media_id_fields = tenant_rules.forbidden_media_fields if tenant_rules else ()
        self.raw = raw
        self.path = path
        self.fields = _no_fields(api)
        self.facts = _NO_FACTS
        self.is_parsed = True
        self.parsed_bytes = 0  # about what `fields` takes
        self.model: str | None = None
        self.adapter: str | None = None
        self.adapter_id: int | None = None
        self.salt: str | None = None
        self.priority = USUAL
        self._is_json = False
        self._raw_fields: dict[str, msgspec.Raw] | None = None
        self._model_in_form: slice | None = None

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

    @property
    def follows(self) -> str | None:
        """The id of the stored response that this request continues, if any."""
        return self._text_field(self.api.follows_field) if self.api.follows_field else None

    @property
    def tenant_salt(self) -> str | None:
        """What `salt` would be if the client had given none."""
        if not self.tenant_rules:
            return None
        return self.tenant_rules.tenant.salt(None) if self.fields.get("cache_salt") else self.salt

    async def read(self, content_type: str, offloader: Offloader) -> None:
        if not self.api.by_cache and content_type.lower().startswith("multipart/"):
            place = await offloader.run(
                len(self.raw), bodies.find_form_field, self.raw, content_type, "model"
            )
            if place and place.stop - place.start <= bodies.LARGE_FIELD:
                self._model_in_form = place
                self.fields = self.api.for_dialect({"model": self.raw[place].decode(errors="replace")})
        elif self.api is LISTED:
            try:
                await self._read_json(offloader)
            except (UnreadableRequest, InvalidRequest):
                # An engine's parser may take what this one does not, and with it any hints and salt.
                if _may_be_an_object(self.raw, content_type):
                    raise
        else:
            self.raw = without_bom(self.raw)
            await self._read_json(offloader)

    def resolve(
        self, models: Collection[str], adapters: Mapping[str, str], meaning: Callable[[str], str] = str
    ) -> None:
        """Work out the model, adapter and salt. `meaning` gives `split_model_name` the fleet's name for an alias."""
        named = meaning(self._text_field("model") or "")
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
        self.salt = self.tenant_rules.tenant.salt(given) if self.tenant_rules else given
        if field := self.facts.media_id_field:
            raise Forbidden(
                f"a media item's `{field}` names it in a cache that all tenants share; leave that out"
            )

    @cached_property
    def turns(self) -> Turns:
        if self.is_parsed and not self.facts.token_ids:
            return read_turns(self.fields, stamp_starts(self.api.name))
        return self.facts.turns

    async def excerpt(self, raw: bytes, offloader: Offloader) -> Self:
        """A request for the same model, adapter and tenant, whose JSON has a part of this one's prompt."""
        part = type(self)(self.api, raw, self.path, tenant_rules=self.tenant_rules)
        await part.read("application/json", offloader)
        part.model = self.model
        part.adapter = self.adapter
        part.salt = self.salt
        return part

    def forget_parsed_prompt(self) -> None:
        """Keep only the bytes of a long prompt. Parsed, it can take many times the room."""
        if self.is_parsed and len(self.raw) > bodies.LARGE_FIELD and self._is_json:
            if self.api.by_cache:
                self.facts = self.facts._replace(turns=self.turns)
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

    def reads_cache_on(self, worker: EngineWorker) -> bool:
        """Whether the hit follows from the prompt's tokens, adapter and salt."""
        if self._keeps_hints and hints.removal_of(hints_for(worker.engine, worker.hints), self.fields):
            return False
        if self.tenant_rules and not self.tenant_rules.keeps_salt(self.fields, worker):
            return False
        return self.dialect(worker.engine).reads_cache(self.fields)

    def hint_headers_for(self, worker: EngineWorker) -> Sequence[str]:
        """The client's headers that this worker must not get."""
        hand_off = hand_off_of(worker.engine)
        return hand_off.headers if hand_off and self._drops_hints_for(worker) else ()

    def priority_headers_for(self, worker: EngineWorker) -> Mapping[str, str]:
        return self.priority.headers_for(worker.engine, self.api.name)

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

    def asking_for_usage(self, worker: EngineWorker) -> Body | None:
        """The changes that make a stream end with its usage, or None if none are needed or they would do more."""
        if not (self.api.streams_usage_if_asked and self.is_streamed):
            return None
        given = self.fields.get("stream_options")
        if not isinstance(given := {} if given is None else given, dict):
            return None
        if any(given.get(key) not in (None, False) for key in ("include_usage", "continuous_usage_stats")):
            return None
        options = self.dialect(worker.engine).usage_options
        return {"stream_options": {**given, **options}} if options else None

    def model_name_for(self, worker: EngineWorker) -> str:
        """The `model` that this worker is sent, which its response repeats."""
        return str((self._model_fields(worker) or {}).get("model", ""))

    def is_renamed_for(self, worker: EngineWorker) -> bool:
        """Whether the worker would refuse the client's own words for the model and adapter, or serve another."""
        if self.api is LISTED or not (self.fields.get("model") or self.adapter):
            return False
        wanted = self._model_fields(worker) or {}
        names = {*wanted, *adapter_fields(self.api.name)}
        return any(self.fields.get(name) != wanted.get(name) for name in names)

    def hints_to_drop(self, worker: EngineWorker) -> list[str]:
        """The client's fields that hold hints which this worker must not get."""
        return [name for name, value in self._hint_removal(worker).items() if self.fields.get(name) != value]

    def for_worker(self, worker: EngineWorker, changes: Body | None = None) -> Payload:
        """The body as this worker should get it, with a hand-off's `changes`.

        It names the model and adapter in the engine's own way, has the tenant's salt and priority, and has no hints.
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
        for_tenant = self.tenant_rules.fields_for(self.fields, worker) if self.tenant_rules else {}
        priority = self.priority.fields_for(worker.engine, self.api.name, self.fields)
        if changes := {**self._hint_removal(worker), **for_tenant, **priority, **(changes or {})}:
            wanted = {**wanted, **{field: value for field, value in changes.items() if value is not None}}
            unwanted += [field for field, value in changes.items() if value is None]
        differing = {field: value for field, value in wanted.items() if self.fields.get(field) != value}
        if not (unwanted or differing):
            return [self.raw]
        if place := self._model_in_form:
            raw = memoryview(self.raw)
            return [raw[: place.start], str(wanted["model"]).encode(), raw[place.stop :]]
        if self.fields and not unwanted and differing.keys().isdisjoint(self.fields):
            return bodies.with_new_fields(self.raw, differing)
        return bodies.with_fields(self._raw_fields or bodies.split_fields(self.raw), wanted, unwanted)

    async def _read_json(self, offloader: Offloader) -> None:
        if len(self.raw) <= LARGE:
            self._take_parsed(parse_request(self.raw, dict[str, Any]))
            self.parsed_bytes = parsed_size(self.raw)
            if self.parsed_bytes > _MOST_SWELLING * len(self.raw):
                self.forget_parsed_prompt()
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
        parsed = (raw for name, raw in raw_fields.items() if self.fields[name] is not raw)
        self.parsed_bytes = sum(parsed_size(bytes(raw)) for raw in parsed)
        self.is_parsed = False
        self._is_json = True

    def _text_field(self, name: str) -> str | None:
        if not isinstance(value := self.fields.get(name), str | None):
            raise InvalidRequest(f"`{name}` must be a string, of at most 64 KiB")
        return value or None

    def _drops_hints_for(self, worker: EngineWorker) -> bool:
        # On a prefill or decode worker, they would upset the router's own hand-off.
        return not self._keeps_hints or worker.role != "aggregated"

    def _hint_removal(self, worker: EngineWorker) -> Body:
        if not self._drops_hints_for(worker):
            return {}
        changes = hints.removal_of(hints_for(worker.engine, worker.hints), self.fields)
        hand_off = hand_off_of(worker.engine)
        return {**changes, **hand_off.cleared(self.fields)} if hand_off else changes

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


def _may_be_an_object(raw: Bytes, content_type: str) -> bool:
    media_type = content_type.partition(";")[0].strip().lower()
    is_json = not media_type or media_type.endswith(("/json", "+json"))
    return is_json and b"{" in raw and not raw.startswith(b"[")


@cache
def _no_fields(api: Api) -> Body:
    """Thousands of open streams share this."""
    return api.for_dialect({})


def check_scope(model: str, adapter: str | None, salt: str | None) -> None:
    """Refuse a name or a salt that is too long to hash."""
    try:
        check_lengths(model, adapter, salt)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
