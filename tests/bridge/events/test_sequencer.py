from kvbus.bridge.events.sequencer import QUIET, REPLAY_TIMEOUT, NumberedBatch, Sequencer


class Script:
    """Drives a sequencer, and notes what it does. A batch is its number, or its number and its life."""

    def __init__(self, replay):
        self.done = []
        self.sequencer = Sequencer(
            self, (lambda start: self.done.append(f"ask {start}")) if replay else None, ""
        )
        self.sequencer.connected(0)
        if replay:
            self.replay()
        self.live(0, 1, 2)
        self.take()

    def apply(self, events):
        self.done.append(events)

    def lose(self, reason):
        self.done.append("lose")

    def warn(self, problem):
        self.warning = problem

    def restart(self):
        self.done.append("restart")

    def live(self, *numbers, life=1):
        for number in numbers:
            self.sequencer.live(NumberedBatch(number, life, number), 0)

    def replay(self, *numbers, life=1, end=True):
        for number in numbers:
            self.sequencer.replayed(NumberedBatch(number, life, number), 0)
        if end:
            self.sequencer.replay_ended(0)

    def reconnect(self):
        self.sequencer.disconnected()
        assert self.sequencer.state == "down"
        self.sequencer.connected(0)

    def take(self):
        done, self.done = self.done, []
        return done


def test_a_repeat_counts_once_and_a_gap_is_a_loss():
    script = Script(replay=False)
    script.live(2, 1, 3, 5, 6)
    assert script.take() == [3, "lose", 5, 6]


def test_a_number_that_goes_back_is_a_new_life():
    script = Script(replay=False)
    script.live(0, 1, life=2)
    script.live(1, 2, life=3)
    assert script.take() == ["lose", "restart", 0, 1, "lose", 1, 2]


def test_without_replay_a_broken_connection_is_a_loss():
    script = Script(replay=False)
    script.reconnect()
    script.live(3)
    assert script.take() == ["lose", 3]


def test_replay_fills_a_gap_once_and_the_worker_is_hidden_meanwhile():
    script = Script(replay=True)
    script.live(4, 5)
    assert script.sequencer.state == "syncing"
    script.replay(3, 4)
    script.live(6)
    assert (script.take(), script.sequencer.state) == (["ask 3", 3, 4, 5, 6], "live")


def test_what_replay_cannot_fill_is_a_loss():
    script = Script(replay=True)
    script.live(6)
    script.replay(5, 6)
    script.live(9)
    script.sequencer.tick(REPLAY_TIMEOUT)
    assert script.take() == ["ask 3", "lose", 5, 6, "ask 7", "lose", 9]


def test_a_hole_in_a_replay_is_asked_for_again():
    script = Script(replay=True)
    script.live(6)
    script.replay(3, 5, end=False)
    script.replay(4, 5, 6)
    assert script.take() == ["ask 3", 3, "ask 4", 4, 5, 6]


def test_a_quiet_engine_is_asked_for_a_lost_last_batch():
    script = Script(replay=True)
    script.sequencer.tick(QUIET)
    assert script.sequencer.state == "live"
    script.replay(3)
    assert script.take() == ["ask 3", 3]


def unanswered_from_the_start():
    """The first replay has been given up, and the whole buffer is asked for again at the time that is returned."""
    script, now = Script(replay=True), REPLAY_TIMEOUT + QUIET
    script.reconnect()
    script.sequencer.tick(REPLAY_TIMEOUT)
    script.sequencer.tick(now)
    assert script.take() == ["ask 2", "lose", "ask 0"]
    return script, now


def test_a_busy_engine_is_given_time_to_send_its_whole_buffer():
    script, now = unanswered_from_the_start()
    for seconds in range(1, 9):
        script.sequencer.tick(now + seconds)
    script.replay(0, 1, 2)
    assert (script.take(), script.sequencer.state) == (["restart", 0, 1, 2], "live")


def test_a_live_batch_does_not_wait_long_for_the_whole_buffer():
    script, now = unanswered_from_the_start()
    script.sequencer.live(NumberedBatch(3, 1, 3), now)
    script.sequencer.tick(now + REPLAY_TIMEOUT)
    assert script.take() == [3]


def test_replay_proves_the_same_life_or_shows_a_new_one():
    script = Script(replay=True)
    script.reconnect()
    script.live(3)
    script.replay(2, 3)
    assert script.take() == ["ask 2", 3]
    script.reconnect()
    script.live(4, life=2)
    script.replay(3, life=2, end=False)
    script.replay(0, 1, 2, 3, life=2)
    assert script.take() == ["ask 3", "lose", "ask 0", "restart", 0, 1, 2, 3, 4]


def test_live_batches_fill_what_replay_lacks_and_may_lag_behind_it():
    script = Script(replay=True)
    script.live(4, 5)
    script.replay(3, 6, 7)
    script.sequencer.tick(QUIET)
    script.replay(10)
    script.live(6, 7, 8, 9, 10, 11)
    assert script.take() == ["ask 3", 3, 4, 5, 6, 7, "ask 8", "lose", 10, 11]


def test_a_replay_socket_of_another_engine_is_found_out():
    script = Script(replay=True)
    script.sequencer.tick(QUIET)
    script.replay(3, 4, life=2)
    script.live(3, 4)
    script.sequencer.tick(10 * QUIET)
    assert script.take() == ["ask 3", 3, 4, "lose", 3, 4]
    assert "contradicts" in script.warning
