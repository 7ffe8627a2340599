"""An operator's reset stays done, whatever the engine replays afterwards."""

from types import SimpleNamespace

import pytest

from kvbus.bridge.checkpoints import feed_state, file_format
from kvbus.bridge.events.resets import ResetLog
from kvbus.bridge.events.sequencer import QUIET, REPLAY_TIMEOUT
from kvbus.stream import codec
from kvbus.stream.messages import Reset
from kvbus.tools.pipeline import Pipeline
from support.rig import MODEL, answers_to, checkpoint_of, feed_for
from support.vllm import END, A, B, C, batch, stored


class Bridge:
    """Has applied `history`, which stores A for the base model and B for an adapter."""

    def __init__(self):
        self.history = [batch(stored([1], A)), batch(stored([2], B, lora_name="sql", extra_keys=[["sql"]]))]
        self.now, self.asked, self.pipeline = 0.0, [], Pipeline()
        self.open()
        self.connect()
        self.replay()
        assert self.state == ((16, 16, 0), "exact")

    def open(self, **options):
        self.feed = feed_for(self.pipeline.publisher, "vllm", request_replay=self.asked.append, **options)

    def restart(self, **options):
        saved = b"".join(checkpoint_of(self.feed))
        self.pipeline = Pipeline()
        self.open(**options)
        feed_state.resume(self.feed, file_format.decode(saved))
        self.connect()

    def connect(self):
        self.feed.on_connection(False, self.now)
        self.feed.on_connection(True, self.now)

    def replay(self, most=None):
        """Answer requests until there are none. With `most`, the engine falls silent after that many batches."""
        while self.asked:
            start, self.asked[:] = self.asked[-1], []
            for number, payload in [*list(enumerate(self.history))[start:], (0, b"")][:most]:
                if not self.asked:
                    self.feed.on_replay_frames([b"", number.to_bytes(8), payload], self.now)

    def wait(self, seconds):
        self.now += seconds
        self.feed.tick(self.now)

    def reset(self, adapter=None):
        answers_to(codec.encode_one(Reset("w", 0, 0, adapter)), self.pipeline.publisher, self.feed)
        self.replay()

    @property
    def state(self):
        self.pipeline.settle()
        view, prompts = self.pipeline.view, ((A, None), (B, "sql"), (C, None))
        matches = tuple(view.match(tokens + END, MODEL, adapter).get("w", 0) for tokens, adapter in prompts)
        return matches, view.workers()["w"].accuracy


@pytest.fixture
def bridge():
    return Bridge()


def slow_replay_after_a_restart(bridge):
    bridge.restart()
    bridge.wait(REPLAY_TIMEOUT)
    bridge.wait(QUIET)


def slow_replay_after_a_reconnection(bridge):
    bridge.connect()
    bridge.wait(REPLAY_TIMEOUT)
    bridge.wait(QUIET)


def restart_with_other_options(bridge):
    bridge.restart(chunk_size=8192)


def edit_of_the_config_with_no_checkpoint(bridge):
    bridge.feed.close()
    bridge.open()
    bridge.connect()


@pytest.mark.parametrize(("adapter", "kept"), [(None, 0), ("sql", 16)])
@pytest.mark.parametrize(
    "lose_position",
    [
        slow_replay_after_a_restart,
        slow_replay_after_a_reconnection,
        restart_with_other_options,
        edit_of_the_config_with_no_checkpoint,
    ],
)
def test_a_replay_from_the_start_does_the_reset_again(bridge, lose_position, adapter, kept):
    bridge.reset(adapter)
    bridge.history.append(batch(stored([3], C)))
    lose_position(bridge)
    assert bridge.asked[-1] == 0
    bridge.replay()
    assert bridge.state == ((kept, 0, 16), "exact")


def test_a_replay_that_dies_before_the_reset_claims_nothing(bridge):
    bridge.reset()
    slow_replay_after_a_restart(bridge)
    bridge.replay(most=1)
    for _ in range(2):
        bridge.wait(REPLAY_TIMEOUT)
    bridge.feed.set_unresponsive(False)
    assert (bridge.state, bridge.feed.workers[0].state) == (((0, 0, 0), "at_least"), "live")


@pytest.mark.parametrize("batches", [1, 3])
def test_a_new_life_of_the_engine_is_not_reset(bridge, batches):
    bridge.reset()
    bridge.history = [batch(stored([1], A)), batch(), batch()][:batches]
    bridge.restart()
    bridge.replay()
    assert bridge.state == ((16, 0, 0), "exact")


def test_a_later_life_of_a_polled_engine_is_not_reset():
    cleared = []
    resets = ResetLog(SimpleNamespace(clear=cleared.append))
    resets.add("sql", (5, 0), None)  # its batches have no fingerprint
    resets.applied((5, 0), replayed=False)
    assert cleared == ["sql"]


@pytest.mark.parametrize("connected", [True, False])
def test_a_batch_that_the_reset_overtook_does_not_undo_it(bridge, connected):
    bridge.history.append(batch(stored([3], C)))
    bridge.feed.on_connection(connected, bridge.now)
    bridge.reset()
    for _ in range(2):
        slow_replay_after_a_restart(bridge)
        bridge.replay()
        assert bridge.state == ((0, 0, 0), "at_least")
