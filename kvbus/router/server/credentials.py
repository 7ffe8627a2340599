"""Decides who may use a route: by the router's token, or by a client's API key."""

import hmac
from collections.abc import Callable

from multidict import CIMultiDict

from kvbus.http.errors import Unauthorized
from kvbus.router.frontend.headers import TOKEN_HEADER
from kvbus.router.server.keys_file import ClientKeys
from kvbus.router.server.routes import Route


class Credentials:
    """The token opens every route. A key opens the clients' routes. With neither set, this refuses nothing."""

    def __init__(self, read_token: Callable[[], str], keys: ClientKeys | None) -> None:
        self.keys = keys
        self._read_token = read_token
        self.reload_token()

    def reload_token(self) -> None:
        self.token = self._read_token().encode()

    def check(self, route: Route | None, headers: CIMultiDict[str]) -> str | None:
        """Raise Unauthorized unless these headers may use the route, or may learn that there is none.

        Return the name of the client's tenant, if it was a key that let it in. The token is taken out of the
        headers, so that no engine is sent it.
        """
        audience = route.audience if route else "clients" if self.keys else "operators"
        if audience == "anyone" or (route and not route.needs_token):
            return None
        scheme, _, value = headers.get("Authorization", "").partition(" ")
        bearer = value.strip() if scheme.lower() == "bearer" else ""
        is_operator = self._is_token(headers.get(TOKEN_HEADER, ""))
        if self._is_token(bearer):
            del headers["Authorization"]
            is_operator = True
        if audience == "clients" and self.keys:
            # A key comes first, so that a proxy which adds the token does not put its clients in one cache.
            for key in filter(None, (bearer, headers.get("X-Api-Key"))):
                if tenant := self.keys.tenant_of(key):
                    return tenant
            if not is_operator:
                raise Unauthorized(
                    "the API key is missing or wrong; send it as a bearer token, or in X-Api-Key"
                )
        if self.token and not is_operator:
            raise Unauthorized(f"send the router's token as a bearer token, or in the header {TOKEN_HEADER}")
        return None

    def _is_token(self, given: str) -> bool:
        return bool(self.token) and hmac.compare_digest(given.encode("latin-1"), self.token)
