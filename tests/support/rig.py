"""One engine's messages through the bridge's and the consumer's logic, with no sockets."""

from typing import ClassVar

from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.commands import Commands
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.responder import BridgeResponder
from kvbus.bus.interfaces import Requester
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline

MODEL = "org/model"


def save_nothing(feed, then):
    then("")


def answers_to(request, publisher, feed, largest=1 << 20):
    """What a bridge that saves nothing answers at once to a request from the bus."""
    answers = []
    responder = BridgeResponder(publisher, Commands(publisher, lambda: [feed], save_nothing))
    responder.answer(request, largest, Requester(answers.append))
    return answers


def checkpoint_of(feed):
    """The parts of its file."""
    taken = []
    feed_state.save(feed, taken.append)
    return file_format.encode(*taken)


def profile_for(engine, name="w", **options):
    plugin = installed().engine(engine)
    return Profile(name, plugin, plugin.options(**options), MODEL)


def feed_for(publisher, engine, name="w", request_replay=None, **options):
    profile = profile_for(engine, name, **options)
    return Feed(publisher, profile, RankIdentity(name), request_replay=request_replay)


class Rig:
    """A worker that has received these events. A subclass names its `engine`, and can `send` more."""

    usual_options: ClassVar = {}  # those that rule out the hit rules which the engine's events would not show

    def __init__(self, *events, name="w", pipeline=None, **options):
        self.name, self.pipeline, self.sequence = name, pipeline or Pipeline(), 0
        self.view = self.pipeline.view
        self.feed = feed_for(self.pipeline.publisher, self.engine, name, **self.usual_options | options)
        self.feed.on_connection(True, 0.0)
        if events:
            self.send(*events)

    def configure(self, **options):
        """As when discovery finds other options."""
        self.feed.configure(profile_for(self.engine, self.name, **self.usual_options | options))
        self.pipeline.settle()

    def publish(self, payload, sequence=None):
        """As the next ZMQ message."""
        sequence = self.sequence if sequence is None else sequence
        self.sequence = sequence + 1
        self.feed.on_frames([b"", sequence.to_bytes(8), payload], 0.0)
        self.pipeline.settle()

    def match(self, tokens, **scope):
        return self.view.match(tokens, MODEL, **scope).get(self.name, 0)

    @property
    def worker(self):
        return self.feed.workers[0]

    @property
    def status(self):
        self.pipeline.settle()
        return self.view.workers()[self.name]
