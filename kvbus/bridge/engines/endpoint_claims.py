"""Decides which engine may read an event endpoint, when several would.

An engine that does not report its endpoint is assumed to use its default one, so two such engines on one host
would both be credited with the cache of whichever has that port. A claim is therefore only as strong as its
evidence, and an assumed endpoint is read only by a claim that is stronger than every other.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvbus.bridge.sources.evidence import Evidence


class Claim(NamedTuple):
    endpoint: str
    evidence: Evidence


class EndpointClaims:
    def __init__(self) -> None:
        self._claims: dict[str, Sequence[Claim]] = {}  # by the engine's name
        self._by_endpoint: dict[str, dict[str, Evidence]] = {}  # in the order in which they were made
        self._listeners: dict[str, Callable[[], None]] = {}

    def claim(self, name: str, claims: Sequence[Claim], on_rival: Callable[[], None] = lambda: None) -> None:
        """Replace an engine's claims. `on_rival` is called whenever another engine claims one of its endpoints."""
        if claims == self._claims.get(name):
            return
        self.release(name)
        self._claims[name], self._listeners[name] = claims, on_rival
        for endpoint, evidence in claims:
            self._by_endpoint.setdefault(_spelling(endpoint), {})[name] = evidence
        for rival in {rival for claim in claims for rival in self.rivals(name, claim.endpoint)}:
            self._listeners[rival]()

    def release(self, name: str) -> None:
        self._listeners.pop(name, None)
        for endpoint in {_spelling(claim.endpoint) for claim in self._claims.pop(name, ())}:
            del self._by_endpoint[endpoint][name]
            if not self._by_endpoint[endpoint]:
                del self._by_endpoint[endpoint]

    def rivals(self, name: str, endpoint: str) -> list[str]:
        """The other engines that claim this endpoint."""
        return [other for other in self._by_endpoint.get(_spelling(endpoint), ()) if other != name]

    def yields_to(self, name: str, endpoint: str) -> str | None:
        """The engine whose claim keeps this one from reading the endpoint, if any."""
        claims = self._by_endpoint[_spelling(endpoint)]
        own, best = claims[name], max(claims, key=claims.__getitem__)  # of equals, the first
        if own == Evidence.CONFIGURED:  # a config may give one endpoint to several engines, each with a topic
            return None
        if own == Evidence.REPORTED:
            return None if best == name else best
        return next((other for other in claims if other != name and claims[other] >= own), None)


def _spelling(endpoint: str) -> str:
    """One spelling for the names of this machine."""
    if not endpoint.startswith("tcp://"):
        return endpoint
    return endpoint.lower().replace("//localhost:", "//127.0.0.1:").replace("//[::1]:", "//127.0.0.1:")
