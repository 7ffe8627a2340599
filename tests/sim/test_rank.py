"""One rank on the simulated clock, so that its timing can be checked without waiting."""

import pytest

from kvbus.sim.clock import Clock
from kvbus.sim.model import SimulatedModel
from kvbus.sim.rank import Rank
from kvbus.sim.spec import EngineSpec, Timing

# A prefill takes 1 ms a token, and a pass of decoding 10 ms.
ROUND = Timing(prefill_ms=0, prefill_token_ms=1, prefill_square_ms=0, decode_ms=10, decode_context_ms=0)
MODEL = SimulatedModel(engine=EngineSpec(block_size=4, blocks=20, batch_tokens=16), answer_tokens=3)


class ClockedRank(Rank):
    def __init__(self):
        self.clock = Clock()
        super().__init__(self.clock, MODEL.engine, ROUND, publish=lambda events: None)

    def start(self, prompt):
        """Return the request, and a list that gets the time of each of its tokens, from now."""
        request = MODEL.read("completions", {"prompt": prompt})
        started = self.clock.now
        times = []
        self.submit(request, lambda: times.append(self.clock.now - started))
        return request, times

    def run_for(self, ms):
        limit = self.clock.now + ms
        self.clock.at(limit + 1, lambda: None)
        while self.clock.step(limit):
            pass


def test_the_first_token_waits_only_for_the_part_of_the_prompt_that_is_not_cached():
    rank = ClockedRank()
    for prompt, uncached in ("a" * 40, 40), ("a" * 24 + "b" * 16, 16):
        _, times = rank.start(prompt)
        rank.run_for(100)
        assert times == [uncached, uncached + 10, uncached + 20]


@pytest.mark.parametrize("after_ms", [0, 5, 20, 45, 55, 70])
@pytest.mark.parametrize("which", [0, 1], ids=["running", "waiting"])
def test_an_abort_at_any_stage_frees_the_blocks_and_lets_the_other_request_finish(which, after_ms):
    rank = ClockedRank()
    started = [rank.start(letter * 41) for letter in "ab"]  # only one fits at a time
    rank.run_for(after_ms)
    aborted, its_times = started.pop(which)
    rank.abort(aborted)
    tokens_so_far = len(its_times)
    rank.run_for(200)
    load = rank.load()
    assert (len(its_times), len(started[0][1])) == (tokens_so_far, MODEL.answer_tokens)
    assert (len(rank), load.running, load.waiting, load.kv_used) == (0, 0, 0, 0)
