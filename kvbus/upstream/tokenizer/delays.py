"""Measures how much slower than usual each engine is to give tokens. It does no I/O, and is given the time."""

import math
from dataclasses import dataclass, field

_FIXED_COST = 8 << 10  # a call takes about as long as tokenizing this many more bytes would
_USUAL_SPREAD = 4  # a call may take this many times the usual without counting as delayed
_NEWEST_SHARE = 0.1  # of the moving mean
_RETRY_INTERVAL = 5.0  # seconds
_MOST_ENGINES = 16_384


@dataclass(eq=False, slots=True)
class TimedCall:
    url: str
    size: int
    started: float
    due: float


@dataclass(slots=True)
class _Engine:
    delay: float = 0.0  # of its last call
    last_asked: float = -math.inf
    running: dict[TimedCall, None] = field(default_factory=dict)  # oldest first


class Delays:
    """Names each engine by its URL. Times are in seconds."""

    def __init__(self) -> None:
        self._engines: dict[str, _Engine] = {}
        self._seconds_for_a_byte = 1e-6

    def delay(self, url: str, now: float) -> float:
        """By how much its last call was late, or its oldest running call is."""
        if not (engine := self._engines.get(url)):
            return 0.0
        return max(engine.delay, now - next(iter(engine.running)).due) if engine.running else engine.delay

    def is_worth_another_try(self, url: str, now: float) -> bool:
        engine = self._engines.get(url)
        return not engine or (not engine.running and now - engine.last_asked > _RETRY_INTERVAL)

    def begin(self, url: str, body_bytes: int, now: float) -> TimedCall:
        if not (engine := self._engines.get(url)):
            if len(self._engines) >= _MOST_ENGINES:  # most of them have left the fleet by now
                self._engines = {known: each for known, each in self._engines.items() if each.running}
            engine = self._engines[url] = _Engine()
        size = body_bytes + _FIXED_COST
        call = TimedCall(url, size, started=now, due=now + _USUAL_SPREAD * size * self._seconds_for_a_byte)
        engine.running[call] = None
        engine.last_asked = now
        return call

    def end(self, call: TimedCall, now: float, *, has_tokens: bool) -> None:
        """A call that fails or is given up can show that an engine is slow, but not that it is quick."""
        engine = self._engines[call.url]
        del engine.running[call]
        late = max(now - call.due, 0.0)
        engine.delay = late if has_tokens else max(engine.delay, late)
        if has_tokens:
            # One slow engine must not make slowness usual, and yet the mean has to follow a slow fleet.
            pace = (min(now, call.due) - call.started) / call.size
            self._seconds_for_a_byte += _NEWEST_SHARE * (pace - self._seconds_for_a_byte)
