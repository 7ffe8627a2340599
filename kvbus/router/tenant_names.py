"""Works out a request's tenant, from its API key and from a gateway's header. No I/O."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from multidict import CIMultiDict

from kvbus.http.errors import Forbidden, InvalidRequest
from kvbus.router.context import RequestContext
from kvbus.upstream.tenant import Tenant

_LONGEST_NAME = 512
# A proxy joins the lines of a header with commas, so a value that has one may begin with a client's own.
_IN_A_HEADER = re.compile(r"[^,]{1,256}")


@dataclass(frozen=True)
class Tenants:
    secret: bytes = field(repr=False)
    header: str | None
    shared_paths: Collection[str]  # which tenants may use even if the engine drops their salt there

    def identify(self, request: RequestContext) -> Tenant | None:
        """Complete the request's `tenant`, and return that tenant if there is one."""
        if self.header and (request.kind != "passed" or request.raw_body):
            value = self._header_value(request, self.header)
            # The header names a tenant within the key's, so that no key can claim another's clients.
            prefix = f"{request.tenant}/" if request.tenant else ""
            request.tenant = prefix + value
            if not value.isascii():
                with suppress(UnicodeError):  # headers are read as Latin-1, and gateways send UTF-8
                    request.shown_tenant = prefix + value.encode("latin-1").decode()
        return None if request.tenant is None else self.named(request.tenant)

    def named(self, name: str) -> Tenant:
        if not (0 < len(name) <= _LONGEST_NAME and name.encode(errors="replace").decode() == name):
            raise InvalidRequest(f"a tenant's name must be valid text of 1 to {_LONGEST_NAME} characters")
        return Tenant(name, self.secret)

    def _header_value(self, request: RequestContext, header: str) -> str:
        # Read as Latin-1, the last byte of a UTF-8 letter may look like a space, and must stay.
        value = ",".join(CIMultiDict(request.headers).getall(header, ())).strip(" \t")
        if not _IN_A_HEADER.fullmatch(value):
            raise Forbidden(
                f"the header {header} must name one tenant, in at most 256 characters with no comma; "
                "have the gateway set it on every request, in place of any that the client sent"
            )
        return value
