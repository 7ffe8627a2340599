"""A policy plugin written to the docs of 455d372. It is never updated."""

import math

from kvbus.plugin import hookimpl
from kvbus.selection import Policy


class Warmest(Policy):
    name = "warmest"
    guesses = True
    avoid: str = ""

    def costs(self, candidates):
        return [math.inf if each.worker.name == self.avoid else _cost(each) for each in candidates]


def _cost(candidate):
    """It reads every field that the docs give a candidate."""
    assert candidate.match.gpu <= candidate.match.remote <= candidate.prompt_tokens
    load = candidate.prefill_tokens + candidate.decode_tokens + candidate.added_tokens + candidate.requests
    crowding = candidate.hot_tokens + candidate.common_tokens + candidate.pressure
    return (load + crowding) / 1000 - candidate.cached_tokens


@hookimpl
def kvbus_policy():
    return Warmest
