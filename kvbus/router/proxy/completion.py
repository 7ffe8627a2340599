"""A client's OpenAI request: whom it can go to, and how each engine must have it spelt. No I/O."""

import logging
from codecs import BOM_UTF8
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.plugin import Dialect
from kvbus.plugin.registry import installed
from kvbus.router import wire
from kvbus.router.fleet import Fleet, Member
from kvbus.router.shapes import U32
from kvbus.router.wire import Refusal

log = logging.getLogger("kvbus")


@cache
def dialect_of(engine: str) -> Dialect:
    try:
        return installed().engine(engine).dialect
    except KvbusError as error:
        log.warning("the proxy cannot use these workers' adapters or tokenize route: %s", error)
        return Dialect()


@cache
def _adapter_fields() -> dict[str, Dialect]:
    dialects = (engine.dialect for engine in installed().added.values())
    return {dialect.adapter_field: dialect for dialect in dialects if dialect.adapter_field}


def engine_model(member: Member, asked: str) -> str:
    """A name that the engine itself knows its model by."""
    aliases = member.description.aliases
    return asked if asked in aliases else aliases[0] if aliases else member.description.model


def token_ids(value: Any) -> list[int] | None:
    try:
        return msgspec.convert(value, list[U32])
    except msgspec.ValidationError:
        return None


class Completion:
    def __init__(self, raw: bytes, fleet: Fleet) -> None:
        self.raw, self._fleet = raw.removeprefix(BOM_UTF8), fleet
        self.body = body = wire.parse(raw, dict[str, Any])
        if not isinstance(body.get("model"), str):
            raise Refusal(422, "`model` must be a string; GET /v1/models lists the models")
        if not isinstance(body.get("cache_salt"), str | None):
            raise Refusal(422, "`cache_salt` must be a string")
        self.salt: str | None = body.get("cache_salt") or None
        self.model, self.adapter = fleet.split(body["model"])
        self.adapter_id: int | None = None
        for field, dialect in _adapter_fields().items():
            if body.get(field) is not None:
                self._take_adapter(field, dialect)

    @property
    def ids(self) -> list[int] | None:
        """The prompt, if the client gave one as token ids."""
        prompt = self.body.get("prompt")
        if not isinstance(prompt, list) or "messages" in self.body:
            return None
        return token_ids(prompt[0] if len(prompt) == 1 and isinstance(prompt[0], list) else prompt)

    @property
    def tokenizable(self) -> Any:
        """The body with a batch of one prompt unwrapped, or None for a larger batch."""
        prompt = self.body.get("prompt")
        if "messages" in self.body or isinstance(prompt, str):
            return self.body
        single = isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str)
        return self.body | {"prompt": prompt[0]} if single and prompt else None

    @property
    def has_media(self) -> bool:
        messages = self.body.get("messages")
        contents = (
            [m.get("content") for m in messages if isinstance(m, dict)] if type(messages) is list else []
        )
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)

    def workers(self) -> Sequence[Member]:
        """Those that could serve it, whatever their health."""
        members = self._fleet.serving(self.model)
        able = [m for m in members if m.description.url and m.description.role == "aggregated"]
        if not able:
            raise Refusal(503, "the proxy needs an aggregated worker with a `url`, and this model has none")
        if self.adapter and not (able := [m for m in able if self._spelling(m) is not None]):
            listed = ", ".join(sorted({name for m in members for name in m.description.adapters})[:50])
            raise Refusal(
                404,
                f"no worker can be sent the adapter {self.adapter!r:.200} (listed: {listed or 'none'}); load "
                "it, name it in the engine's own way, and install the engine's plugin beside the router",
            )
        return able

    def spelt_for(self, member: Member) -> bytes:
        """Every other field keeps the client's own bytes."""
        spelling = self._spelling(member)
        if spelling is None:  # it was unloaded while the request waited
            raise Refusal(503, f"{member.name} no longer has the adapter; try again")
        foreign = [field for field in _adapter_fields() if field in self.body and field not in spelling]
        if not foreign and all(self.body.get(field) == value for field, value in spelling.items()):
            return self.raw
        fields: dict[str, Any] = wire.parse(self.raw, dict[str, msgspec.Raw])
        return msgspec.json.encode({k: v for k, v in fields.items() if k not in foreign} | dict(spelling))

    def _spelling(self, member: Member) -> Any:
        worker = member.description
        model = engine_model(member, self.model)
        return dialect_of(worker.engine).spell(self.body, model, self.adapter, worker.adapters)

    def _take_adapter(self, field: str, dialect: Dialect) -> None:
        try:
            name, number = dialect.adapter(self.body[field])
        except KvbusError as error:
            raise Refusal(422, f"`{field}` {error}") from None
        if self.adapter not in (None, name):
            raise Refusal(422, f"`{field}` names a second adapter; name one")
        self.adapter, self.adapter_id = name, self.adapter_id if number is None else number
