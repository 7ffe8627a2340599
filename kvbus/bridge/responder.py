"""Takes what arrives from the bus: an operator's command, or a consumer's request."""

import logging
from collections.abc import Callable

from kvbus.base.throttle import Throttle
from kvbus.bridge.commands import Commands
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.evidence.reports import RouterReports
from kvbus.bus.interfaces import Requester
from kvbus.stream import codec
from kvbus.stream.messages import Drain, Fetch, Message, Notice, Ping, Reset, Verdicts
from kvbus.stream.proofs import ProofChecker

log = logging.getLogger("kvbus")


class BridgeResponder:
    """The bridge's `kvbus.bus.interfaces.Responder`. It does no I/O.

    A stranger may only read, unless it proves that it has the hash secret. `proofs` is None if there is no secret.
    """

    def __init__(self, publisher: Publisher, commands: Commands, proofs: ProofChecker | None = None) -> None:
        self._publisher = publisher
        self._commands = commands
        self._reports = RouterReports(publisher)
        self._proofs = proofs
        self._warnings = Throttle()
        self.is_open = False
        self._waiting_greetings: list[Callable[[], None]] = []

    def open(self) -> None:
        """Start greeting consumers. A greeted consumer takes the list of workers to be complete."""
        self.is_open = True
        for greet in self._waiting_greetings:
            greet()
        self._waiting_greetings.clear()

    def when_open(self, greet: Callable[[], None]) -> None:
        if self.is_open:
            greet()
        else:
            self._waiting_greetings.append(greet)

    def greet(self, largest: int) -> list[bytes]:
        return self._publisher.greet(largest)

    def send_heartbeats(self, largest: int) -> None:
        self._publisher.send_heartbeats(largest)

    def answer(self, request: bytes, largest: int, requester: Requester) -> None:
        try:
            messages = codec.decode(request)
        except codec.UnreadableError:
            return
        for asked in messages[:1]:
            unproven = self._unproven(asked, request) if requester.is_stranger else None
            if isinstance(asked, Reset | Drain):
                self._commands.obey(asked, largest, requester, unproven=unproven)
            elif unproven:
                return
            elif isinstance(asked, Verdicts | Notice):
                self._reports.take(asked)
            else:
                self._publisher.answer(asked, largest, requester.reply)

    def _unproven(self, asked: Message, request: bytes) -> str | None:
        # Only the reads are listed, so that a new kind of request needs a proof from the start.
        if isinstance(asked, Fetch | Ping):
            return None
        refusal = (
            self._proofs.refusal(request) if self._proofs else "the bridge has no hash secret; give it one"
        )
        kind = type(asked).__name__.lower()
        if refusal and self._warnings.allows((kind, refusal), self._publisher.clock()):
            log.warning("refused a `%s` message from a router or an operator: %s", kind, refusal)
        return refusal
