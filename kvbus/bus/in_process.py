"""Joins a bridge to a consumer on the same event loop, with no socket and no thread between them."""

import asyncio
import logging
import time

from kvbus.base.throttle import Throttle
from kvbus.base.tracebacks import type_and_place
from kvbus.bus.interfaces import Listener, Peer, Requester, Responder

log = logging.getLogger("kvbus")

_LARGEST = 1 << 20  # bytes of a snapshot's page, which the loop applies without a break


class InProcessLink:
    """To the consumer it is a `ConsumerTransport` and its one `Peer`. It carries the same payloads as a bus.

    The consumer calls `follow` and the bridge calls `serve`, in either order.
    """

    relayed = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._listener: Listener | None = None
        self._responder: Responder | None = None
        self._is_greeted = False
        self._warnings = Throttle()

    def follow(self, listener: Listener) -> "InProcessLink":
        self._listener = listener
        self._greet_when_open()
        return self

    def serve(self, responder: Responder) -> None:
        self._responder = responder
        self._greet_when_open()

    def publish(self, payload: bytes) -> None:
        """Have the consumer apply the payload before this returns."""
        try:
            if self._listener:
                self._listener.receive(self, payload)
        except Exception as error:  # such as a MemoryError, which must not cost the bus its payloads
            if self._warnings.allows(cause := type_and_place(error), time.monotonic()):
                log.warning(
                    "the index could not apply an update (%s), so it loads this bridge's workers again", cause
                )

    def ask(self, request: bytes) -> None:
        # A consumer asks while it applies a payload, and so in the middle of the bridge's flush.
        asyncio.get_running_loop().call_soon(self._answer, request)

    def command(self, peer: Peer, request: bytes) -> None:
        self.ask(request)

    def waiting_for(self) -> str | None:
        return None if self._is_greeted else "the bridge in this process is starting"

    async def close(self) -> None:
        self._listener, self._is_greeted = None, False

    def stop_serving(self) -> None:
        self._responder, self._is_greeted = None, False
        if self._listener:
            self._listener.gone(self)

    def _answer(self, request: bytes) -> None:
        if self._responder:
            self._responder.answer(request, _LARGEST, Requester(self.publish))

    def _greet_when_open(self) -> None:
        if self._listener and self._responder:
            self._responder.when_open(self._greet)

    def _greet(self) -> None:
        if self._responder:
            for payload in self._responder.greet(_LARGEST):
                self.publish(payload)
            self._is_greeted = True
