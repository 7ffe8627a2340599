"""Tells whether one model's conversations evict each other so fast that it pays to hold new ones back.

It pays only if all of these are true. Most prompt tokens belong to conversations that come back within seconds, as an
agent's do, so that there is a working set to protect. The workers spend a good part of their time computing those
tokens again. And they are busy enough for that to delay other requests. A fleet that is merely overloaded, or whose
users come back after minutes, or that has time to spare, gains nothing from waiting.
"""

import math

# In seconds.
_SOON = 30.0  # the longest pause after which a conversation should still find its prompt
_WASTE_MEMORY = 15.0
_TRAFFIC_MEMORY = 60.0
_LOAD_MEMORY = 5.0
_LASTS = 60.0  # after the last evidence
_LINGERS = 10.0  # after the last request was held

_LEAST_RETURNING = 0.5  # of the prompt tokens
_HIGH_WASTE = 0.04  # of the workers' time
_SOME_WASTE = 0.005
_LEAST_STALLED = 0.35  # requests on each worker, on average over time, that stand still for that waste


class Thrashing:
    """Evidence that fades with time.

    Attributes:
        is_on: Whether requests should be held for cache space.
        waste: The share of the workers' time that has lately gone on prompts which were evicted and soon came back.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.waste = 0.0
        self._in_flight = 0.0  # on each worker, as a moving mean
        self._prompt_tokens = self._returning_tokens = 0.0
        self._updated_at = self._until = -math.inf

    @property
    def is_near(self) -> bool:
        """Whether it is worth the work of following each worker's working set."""
        return self.is_on or self.waste > _SOME_WASTE

    def note_prompt(self, tokens: int) -> None:
        self._prompt_tokens += tokens

    def note_return(self, tokens: int, pause: float) -> None:
        """A prompt begins with these tokens of an earlier one, whose answer ended `pause` seconds ago."""
        if pause <= _SOON:
            self._returning_tokens += tokens

    def note_waste(self, seconds: float, pause: float) -> None:
        """What was evicted during such a pause costs this much of each worker's time."""
        if pause <= _SOON:
            self.waste += seconds / _WASTE_MEMORY

    def update(self, now: float, in_flight: float, *, is_holding: bool) -> None:
        """`in_flight` is the mean number of requests on a worker."""
        elapsed = max(now - self._updated_at, 0.0)
        self._updated_at = now
        self.waste *= math.exp(-elapsed / _WASTE_MEMORY)
        self._in_flight += (in_flight - self._in_flight) * -math.expm1(-elapsed / _LOAD_MEMORY)
        kept = math.exp(-elapsed / _TRAFFIC_MEMORY)
        self._prompt_tokens *= kept
        self._returning_tokens *= kept
        has_working_set = self._returning_tokens > _LEAST_RETURNING * self._prompt_tokens
        if has_working_set and self.waste > _HIGH_WASTE and self.waste * self._in_flight > _LEAST_STALLED:
            self._until = now + _LASTS
        elif has_working_set and self.is_on and is_holding:
            # Holding removes the evidence, and to let everyone in would only bring it back.
            self._until = max(self._until, now + _LINGERS)
        self.is_on = now < self._until
