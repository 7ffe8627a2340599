"""Takes what arrives from the bus: an operator's command, or a consumer's request."""

from collections.abc import Callable

from kvbus.bridge.commands import Commands
from kvbus.bridge.events.publisher import Publisher
from kvbus.bus.interfaces import Requester
from kvbus.stream import codec
from kvbus.stream.messages import Drain, Reset


class BridgeResponder:
    """The bridge's `kvbus.bus.interfaces.Responder`. It does no I/O."""

    def __init__(self, publisher: Publisher, commands: Commands) -> None:
        self._publisher = publisher
        self._commands = commands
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
            if isinstance(asked, Reset | Drain):
                self._commands.obey(asked, largest, requester)
            else:
                self._publisher.answer(asked, largest, requester.reply)
