"""The bridge's and the consumer's logic in one thread, for tools that need no sockets between them."""

from random import Random

from kvbus.base.hashing import canonical_hash
from kvbus.bridge.events.publisher import Publisher
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.stream import codec

_LARGEST = 1 << 20  # bytes in a payload


def _stopped_clock() -> float:
    return 0.0


class Pipeline:
    """A bridge and a consumer in one thread, joined by the encoded stream. Time stands still.

    Add workers to `publisher`, call `settle`, and ask `view`. To the consumer's follower this object is the
    bridge, which is why it has `name`, `relayed` and `ask`.
    """

    name = "the pipeline"
    relayed = False

    def __init__(self) -> None:
        canonical = canonical_hash(b"")
        self._payloads: list[bytes] = []
        self._follower = Follower(canonical, clock=_stopped_clock, random=Random(0))
        self.view = View(self._follower)
        self.publisher = Publisher(
            canonical,
            first_epoch=1,
            heartbeat=1.0,
            clock=_stopped_clock,
            send=lambda _model, payload: self._payloads.append(payload),
        )

    def ask(self, request: bytes) -> None:
        for asked in codec.decode(request):
            self.publisher.answer(asked, _LARGEST, self._payloads.append)

    def settle(self, *, heartbeats: bool = True) -> None:
        """Bring the consumer up to date. With `heartbeats`, also bring the counters and check the digests."""
        (self.publisher.send_heartbeats if heartbeats else self.publisher.flush)(_LARGEST)
        while self._payloads:
            payloads, self._payloads = self._payloads, []
            for payload in payloads:
                self._follower.receive(self, payload)
