"""Plays a recording through the daemon's own logic, with function calls in place of sockets."""

from random import Random

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.bridge.logic.feed import Feed
from kvbus.bridge.logic.publisher import Publisher
from kvbus.bridge.logic.worker import Profile, RankIdentity
from kvbus.consumer.follower import Follower
from kvbus.consumer.view import View
from kvbus.plugin.registry import installed
from kvbus.tools.recordings.format import Probe, Recording
from kvbus.tools.recordings.score import Score

_LARGEST = 1 << 20


class Pipeline:
    """A bridge and a consumer in one thread, joined by the encoded stream. Time stands still."""

    name = "the pipeline"

    def __init__(self) -> None:
        canonical = canonical_hash(b"")
        self._payloads: list[bytes] = []
        self._follower = Follower(canonical, clock=float, random=Random(0))
        self.view = View(self._follower)
        self.publisher = Publisher(
            canonical,
            first_epoch=1,
            heartbeat=1.0,
            clock=float,
            send=lambda _model, payload: self._payloads.append(payload),
        )

    def ask(self, request: bytes) -> None:
        answers = self.publisher.answer(request, _LARGEST)
        self._payloads += answers

    def settle(self, *, beat: bool = True) -> None:
        """Bring the consumer up to date. A heartbeat also brings the counters and checks the digest."""
        (self.publisher.beat if beat else self.publisher.flush)(_LARGEST)
        while self._payloads:
            payloads, self._payloads = self._payloads, []
            for payload in payloads:
                self._follower.receive(self, payload)


def profile_of(recording: Recording, name: str) -> Profile:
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
            f"{recording.path}: the header's `config` is not usable ({error}); correct it"
        ) from None


def verify(recording: Recording) -> Score:
    name = "recorded"
    pipeline, score = Pipeline(), Score(recording)
    feed = Feed(pipeline.publisher, profile_of(recording, name), RankIdentity(name), one_rank=True)
    feed.connection(True, 0.0)
    for record in recording:
        if isinstance(record, Probe):
            pipeline.settle()
            score.ask(pipeline.view, name, record)
            continue
        if len(record.frames) == 1:
            feed.message(None, record.frames[0], 0.0)
        else:
            feed.frames(record.frames, 0.0)
        pipeline.settle(beat=False)
    pipeline.settle()
    score.note_status(pipeline.view, name)
    return score
