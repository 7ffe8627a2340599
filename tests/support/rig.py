"""One engine's messages through the bridge's and the consumer's logic, with no sockets."""

from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.commands import Commands
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.profile import Profile, RankIdentity
from kvbus.bridge.responder import BridgeResponder
from kvbus.bus.interfaces import Requester
from kvbus.plugin.registry import installed
from kvbus.tools.pipeline import Pipeline

MODEL = "org/model"


def answers_to(request, publisher, feed, largest=1 << 20):
    """What a bridge with no checkpoints answers at once to a request from the bus."""
    answers = []
    responder = BridgeResponder(publisher, Commands(publisher, lambda: [feed]))
    responder.answer(request, largest, Requester(answers.append))
    return answers


def checkpoint_of(feed):
    """The parts of its file."""
    taken = []
    feed_state.save(feed, taken.append)
    return file_format.encode(*taken)


class Rig:
    def __init__(self, engine, name="w", pipeline=None, **options):
        plugin = installed().engine(engine)
        self.name, self.pipeline, self.sequence = name, pipeline or Pipeline(), 0
        self.view = self.pipeline.view
        self.feed = Feed(
            self.pipeline.publisher,
            Profile(name, plugin, plugin.options(**options), MODEL),
            RankIdentity(name),
        )
        self.feed.on_connection(True, 0.0)

    def publish(self, payload, sequence=None):
        """As the next ZMQ message."""
        sequence = self.sequence if sequence is None else sequence
        self.sequence = sequence + 1
        self.feed.on_frames([b"", sequence.to_bytes(8), payload], 0.0)
        self.pipeline.settle()

    def match(self, tokens, **scope):
        return self.view.match(tokens, MODEL, **scope).get(self.name, 0)

    @property
    def status(self):
        self.pipeline.settle()
        return self.view.workers()[self.name]
