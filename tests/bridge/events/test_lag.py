"""A queue on the link to an engine is told from a change in the engine's clock."""

import itertools
from collections import deque

import pytest

from kvbus.bridge.events.lag import LagMeter

STEP = 0.1


class Line:
    """An engine that makes a batch in each step, a link to it, and the probes that the meter asks for."""

    def __init__(self, *, offset=0.0, can_probe=True, size=100):
        self.now, self.clock, self.size = 0.0, offset, size
        self.meter = LagMeter(lambda: self.now, can_probe=can_probe)
        self.queue, self.numbers, self.credit, self.probes = deque(), itertools.count(), 0.0, 0

    def run(self, seconds, *, speed=10.0, clock_rate=1.0, busy=True, before_the_socket=False):
        """`speed` is the batches that the link carries in a step. Returns the lag that was reported in each step."""
        reported = []
        for _ in range(round(seconds / STEP)):
            self.now, self.clock = self.now + STEP, self.clock + STEP * clock_rate
            probing = self.meter.wants_probe
            if busy:
                self.queue.append((next(self.numbers), self.clock, self.now))
                if probing:
                    self.probes += 1
                    self.meter.probed(self.queue[0 if before_the_socket else -1][0], self.now)
            self.credit = min(self.credit, 1) + speed
            while self.queue and self.credit >= 1:
                number, timestamp, _ = self.queue.popleft()
                self.credit -= 1
                self.meter.observe(number, timestamp, self.size, self.now)
            reported.append(self.meter.seconds(self.now))
        return reported

    @property
    def true_lag(self):
        return self.now - self.queue[0][2] if self.queue else 0.0


@pytest.mark.parametrize("offset", [0, -3600, 1e9])
@pytest.mark.parametrize("can_probe", [True, False])
@pytest.mark.parametrize("speed", [0.5, 0.95])
def test_a_slow_link_is_measured_and_forgiven_when_it_has_caught_up(offset, can_probe, speed):
    line = Line(offset=offset, can_probe=can_probe)
    line.run(1)
    assert line.run(100, speed=speed)[-1] == pytest.approx(line.true_lag, abs=0.5)
    assert line.true_lag > 4
    assert line.run(10)[-1] == 0


@pytest.mark.parametrize("step", [-3600, -5, 5, 3600])
@pytest.mark.parametrize("idle", [0, 10])
def test_a_step_of_the_clock_is_no_lag(step, idle):
    line = Line()
    line.run(1)
    line.run(idle, busy=False)
    line.clock += step
    assert max(line.run(10)) == 0


@pytest.mark.parametrize("step", [-3600, -6, 6, 3600])
def test_a_step_of_the_clock_does_not_excuse_a_queue(step):
    line = Line()
    line.run(16, speed=0.5)
    line.clock += step
    assert min(line.run(60, speed=1)) > 7


@pytest.mark.parametrize("rate", [0.9, 1.1])
def test_a_drifting_clock_is_no_lag_and_costs_few_probes(rate):
    line = Line()
    assert max(line.run(600, clock_rate=rate)) == 0
    assert line.probes <= 60


@pytest.mark.parametrize("rate", [0, 0.001])
def test_a_recording_that_is_played_slowly_is_no_lag(rate):
    assert max(Line(offset=-1e6).run(30, clock_rate=rate)) == 0


def test_a_queue_that_the_probe_waits_in_too_is_noticed_if_the_clocks_agreed():
    line = Line()
    assert line.run(20, speed=0.5, before_the_socket=True)[-1] > 3
    assert line.run(10)[-1] == 0


def test_a_link_that_stops_with_a_queue_stays_behind():
    line = Line()
    line.run(10, speed=0.5)
    assert min(line.run(10, speed=0, busy=False)) > 3


def test_the_wait_for_a_large_message_is_not_taken_for_quiet():
    line = Line(size=1 << 20, can_probe=False)
    line.run(20, speed=0.025)
    assert min(line.run(20, speed=0.025)) > 3


def test_without_a_probe_the_clock_is_excused_after_a_quiet_second():
    line = Line(can_probe=False)
    line.run(1)
    line.run(10, busy=False)
    line.clock -= 5
    assert line.run(2)[-1] == pytest.approx(5)
    line.run(2, busy=False)
    assert max(line.run(5)) == 0
