"""What one request of a tenant must carry, and where it may go, to stay out of other tenants' reach. No I/O."""

from collections.abc import Collection

from kvbus.http.errors import Unavailable
from kvbus.plugin import Body, Dialect, api_of
from kvbus.upstream.apis import UNCACHED_PATHS
from kvbus.upstream.plugin_calls import dialect_of, media_id_fields
from kvbus.upstream.tenant import Tenant
from kvbus.upstream.worker import EngineWorker


class TenantRules:
    """Each `body` is that of the one request to `path`."""

    def __init__(self, tenant: Tenant, path: str, *, may_share_cache: bool) -> None:
        """With `may_share_cache`, the operator lets the request use caches that the tenant's salt does not divide."""
        self.tenant = tenant
        self._path = path
        self._may_share_cache = may_share_cache
        self._keeps_salt: dict[tuple[str, str], bool] = {}  # by engine and release

    @property
    def forbidden_media_fields(self) -> Collection[str]:
        return () if self._may_share_cache else media_id_fields()

    def keeps_salt(self, body: Body, worker: EngineWorker) -> bool:
        if (key := (worker.engine, worker.release)) not in self._keeps_salt:
            self._keeps_salt[key] = _dialect(body, worker).keeps_salt(self._path, body, worker.release)
        return self._keeps_salt[key]

    def allow(self, body: Body, worker: EngineWorker) -> bool:
        """Whether no other tenant could find the prompt in this worker's cache, or the operator accepts that."""
        uses_no_cache = self._path in UNCACHED_PATHS or self._path in _dialect(body, worker).uncached_routes
        return self._may_share_cache or uses_no_cache or self.keeps_salt(body, worker)

    def fields_for(self, body: Body, worker: EngineWorker) -> Body:
        """The fields to set in the body."""
        if not self.allow(body, worker):  # its engine has changed while the request waited
            raise Unavailable(f"{worker.name} would no longer keep the tenant's cache salt; try again")
        fields = {}
        # A client's own salt is replaced on every route, or it could name the one that another tenant is given.
        if body.get("cache_salt") or self.keeps_salt(body, worker):
            fields["cache_salt"] = self.tenant.salt(body.get("cache_salt"))
        if api_of(body) == "responses" and (id_field := _dialect(body, worker).response_id_field):
            fields[id_field] = self.tenant.new_response_id()
        return fields


def _dialect(body: Body, worker: EngineWorker) -> Dialect:
    return dialect_of(worker.engine, api_of(body))
