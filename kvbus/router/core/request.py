"""A client's inference request: which workers can serve it, and the body that each must be sent. No I/O."""

from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.plugin import Body
from kvbus.router.core.apis import Api
from kvbus.router.core.errors import InvalidRequest, NotFound, PluginFailed, Unavailable
from kvbus.router.core.fleet import Fleet, FleetWorker
from kvbus.router.core.parsing import parse_json
from kvbus.router.core.plugin_guards import GuardedDialect, adapter_fields, dialect_of


class ClientRequest:
    """The parsed body, with the model, adapter and salt that it asks for."""

    def __init__(self, api: Api, raw: bytes, fleet: Fleet) -> None:
        self.api, self.raw, self._fleet = api, raw.removeprefix(BOM_UTF8), fleet
        self.body = body = api.for_dialect(parse_json(raw, dict[str, Any]))
        if not isinstance(body.get("model"), str):
            raise InvalidRequest("`model` must be a string; GET /v1/models lists the models")
        if not isinstance(body.get("cache_salt"), str | None):
            raise InvalidRequest("`cache_salt` must be a string")
        self.salt: str | None = body.get("cache_salt") or None
        self.model, self.adapter = fleet.split(body["model"])
        self.adapter_id: int | None = None
        for field, dialect in adapter_fields(api.name).items():
            if body.get(field) is not None:
                self._read_adapter(field, dialect)
        self.has_media = api.has_media(body)
        # By engine name, what to tell the prompt's length if that engine serves the request and reports it.
        self.length_listeners: dict[str, Callable[[int], None]] = {}

    def dialect(self, engine: str) -> GuardedDialect:
        return dialect_of(engine, self.api.name)

    def capable_workers(self) -> Sequence[FleetWorker]:
        """The workers that could serve the request, whatever their health. There is at least one."""
        workers = self._fleet.serving(self.model)
        capable = [w for w in workers if w.description.url and w.description.role == "aggregated"]
        if not capable:
            raise Unavailable("the proxy needs an aggregated worker with a `url`, and this model has none")
        if self.adapter and not (capable := [w for w in capable if self._model_fields(w) is not None]):
            listed = ", ".join(sorted({name for w in workers for name in w.description.adapters})[:50])
            raise NotFound(
                f"no worker can be sent the adapter {self.adapter!r:.200} (listed: {listed or 'none'}); load "
                "it, name it in the engine's own way, and install the engine's plugin beside the router",
            )
        return capable

    def body_for(self, worker: FleetWorker) -> bytes:
        """The body, with the model and adapter as this worker's engine names them.

        Every other field keeps the client's own bytes.
        """
        wanted = self._model_fields(worker)
        if wanted is None:  # the adapter was unloaded while the request waited
            raise Unavailable(f"{worker.name} no longer has the adapter; try again")
        unwanted = [
            field for field in adapter_fields(self.api.name) if field in self.body and field not in wanted
        ]
        if not unwanted and all(self.body.get(field) == value for field, value in wanted.items()):
            return self.raw
        fields: dict[str, Any] = parse_json(self.raw, dict[str, msgspec.Raw])
        return msgspec.json.encode({k: v for k, v in fields.items() if k not in unwanted} | dict(wanted))

    def _model_fields(self, worker: FleetWorker) -> Body | None:
        """The fields that ask this worker for the model and adapter, or None if it cannot serve them."""
        described = worker.description
        model = worker.served_name(self.model)
        dialect = self.dialect(described.engine)
        fields: Body | None = dialect.call("spell", self.body, model, self.adapter, described.adapters)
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
