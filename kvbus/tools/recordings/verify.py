"""Plays a recording through the bridge's and the consumer's logic, with calls in place of sockets."""

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline
from kvbus.tools.recordings.format import Probe, RecordedMessage, Recording
from kvbus.tools.recordings.score import Score


def profile_of(recording: Recording, name: str) -> Profile:
    """The plugin, options and model that a recording's header names. A bad header is a KvbusError."""
    header = recording.header
    try:
        engine = installed().engine(header.engine)
        if header.options is None:
            options = engine.recorded_options(header)
        else:
            options = settings.convert(header.options, engine.options, "options")
        return Profile(name, engine, engine.discover_recorded(header, options), header.model)
    except KvbusError as error:
        raise KvbusError(f"{recording.path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise KvbusError(
            f"{recording.path}: the header's `config` is not usable "
            f"({error}: {type_and_place(error)}); correct it"
        ) from None
    except Exception as error:
        raise KvbusError(f"{recording.path}: the plugin failed: {type_and_place(error)}") from None


def deliver(message: RecordedMessage, feed: Feed) -> None:
    """Give a feed a recorded message. One with a single frame is the body of an answer to a poll."""
    if len(message.frames) == 1:
        feed.on_message(None, message.frames[0], 0.0)
    else:
        feed.on_frames(message.frames, 0.0)


def verify(recording: Recording) -> Score:
    """Play a recording, and compare the answer to each probe with the engine's."""
    name = "recorded worker"
    pipeline, score = Pipeline(), Score(recording)
    feed = Feed(pipeline.publisher, profile_of(recording, name), RankIdentity(name), one_rank=True)
    feed.on_connection(True, 0.0)
    for record in recording:
        if isinstance(record, Probe):
            pipeline.settle()
            score.ask(pipeline.view, name, record)
            continue
        deliver(record, feed)
        pipeline.settle(heartbeats=False)
    pipeline.settle()
    score.note_status(pipeline.view, name)
    return score
