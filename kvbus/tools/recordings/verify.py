"""Plays a recording through the bridge's and the consumer's logic, with calls in place of sockets."""

from random import Random

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus.tools.recordings.format import Message, Probe, Recording
from kvbus.tools.recordings.score import Score

_LARGEST = 1 << 20  # bytes in a payload


def _stopped_clock() -> float:
    return 0.0


class Pipeline:
    """A bridge and a consumer in one thread, joined by the encoded stream. Time stands still.

    Add workers to `publisher`, call `settle`, and ask `view`. To the consumer's follower this object is the
    bridge, which is why it has `name` and `ask`.
    """

    name = "the pipeline"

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
        answers = self.publisher.answer(request, _LARGEST)
        self._payloads += answers

    def settle(self, *, beat: bool = True) -> None:
        """Bring the consumer up to date. `beat` adds heartbeats, which bring counters and check digests."""
        (self.publisher.beat if beat else self.publisher.flush)(_LARGEST)
        while self._payloads:
            payloads, self._payloads = self._payloads, []
            for payload in payloads:
                self._follower.receive(self, payload)


def profile_of(recording: Recording, name: str) -> Profile:
    """The plugin, options and model that a recording's header names. A bad header is a KvbusError."""
    header = recording.header
    try:
        engine = installed().engine(header.engine)
        if header.options is not None:
            return Profile(
                name, engine, settings.convert(header.options, engine.options, "options"), header.model
            )
        return Profile(name, engine, engine.recorded_options(header), header.model)
    except KvbusError as error:
        raise KvbusError(f"{recording.path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise KvbusError(
            f"{recording.path}: the header's `config` is not usable "
            f"({error}: {type_and_place(error)}); correct it"
        ) from None


def deliver(message: Message, feed: Feed) -> None:
    """Give a feed a recorded message. One with a single frame is the body of an answer to a poll."""
    if len(message.frames) == 1:
        feed.message(None, message.frames[0], 0.0)
    else:
        feed.frames(message.frames, 0.0)


def verify(recording: Recording) -> Score:
    """Play a recording, and compare the answer to each probe with the engine's."""
    name = "recorded worker"
    pipeline, score = Pipeline(), Score(recording)
    feed = Feed(pipeline.publisher, profile_of(recording, name), RankIdentity(name), one_rank=True)
    feed.connection(True, 0.0)
    for record in recording:
        if isinstance(record, Probe):
            pipeline.settle()
            score.ask(pipeline.view, name, record)
            continue
        deliver(record, feed)
        pipeline.settle(beat=False)
    pipeline.settle()
    score.note_status(pipeline.view, name)
    return score
