"""Which of an engine's sources the bridge may read, and how sure it is that they are that engine's."""

from collections.abc import Callable, Sequence

from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.engines.discovery import are_taps
from kvbus.bridge.engines.endpoint_claims import Claim, EndpointClaims
from kvbus.bridge.sources import transport_of
from kvbus.bridge.sources.evidence import Evidence
from kvbus.bridge.sources.interfaces import Transport
from kvbus.plugin import Source

ASSUMED = (
    "its event endpoint was assumed, as this release does not report it, and may be another engine's; "
    "give it as `events`, as in ENGINE=URL,events=PORT,replay=PORT"
)
UNREAD_RANKS = (
    "the engine has more data-parallel ranks than `events` covers, and any of them may serve a request; "
    "set `ranks` to their number, or list each rank's endpoint in `events`"
)


class EngineEndpoints:
    """One engine's part in the claims that all the engines of a bridge make."""

    def __init__(
        self, config: InstanceConfig, claims: EndpointClaims, on_rival: Callable[[], None] = lambda: None
    ) -> None:
        self._config, self._claims, self._on_rival = config, claims, on_rival
        self.claim(config.sources)

    def claim(self, sources: Sequence[Source]) -> None:
        claims = [
            Claim(endpoint, Evidence.CONFIGURED if self._config.sources else transport.evidence)
            for transport in map(transport_of, sources)
            for endpoint, _ in transport.endpoints()
        ]
        self._claims.claim(self._config.name, claims, self._on_rival)

    def release(self) -> None:
        self._claims.release(self._config.name)

    def conflict(self, sources: Sequence[Source]) -> str | None:
        """Why these claimed sources must not be read, as "cause; remedy", or None if they may be."""
        for source in sources:
            if rival := self._claims.yields_to(self._config.name, source.events):
                if transport_of(source).evidence == Evidence.REPORTED:
                    return f"{source.events} is already read for {rival}; set `events` to this engine's own"
                return (
                    f"this release does not report its event endpoint, and its default, {source.events}, may be "
                    f"that of {rival}; give each engine its own, as in ENGINE=URL,events=PORT,replay=PORT"
                )
        return None

    def usable(self, source: Source) -> Source:
        """The claimed source, less any further endpoint, such as one for replay, that may be another engine's."""
        transport: Transport[Source] = transport_of(source)
        return transport.without(lambda endpoint: bool(self._claims.yields_to(self._config.name, endpoint)))

    def leaves_ranks_unread(self, discovered: Sequence[Source]) -> bool:
        """Whether the config gives fewer sources than the engine has, so that requests cannot be sent to a rank."""
        return 0 < len(self._config.sources) < len(discovered) and not are_taps(discovered)

    def is_in_doubt(self, source: Source) -> bool:
        evidence = transport_of(source).evidence
        contested = self._claims.rivals(self._config.name, source.events)
        return evidence == Evidence.DOUBTFUL or (evidence == Evidence.ASSUMED and bool(contested))
