"""Learns how fast a model's workers prefill and decode, from the times of their answers."""

from kvbus.selection.terms import Settings

_DEFAULT_PREFILL_RATE = 20_000.0  # tokens a second
_KEPT = 0.997  # of the older points' weight, with each new one
_NEWEST_SHARE = 0.05  # of a moving mean
_FEWEST_POINTS = 20
_LEAST_T = 3.0  # standard errors by which a slope must be above 0
_DECODE_COST = 0.13  # tokens of prefill for each token of a running prompt, at which `kv` has its weights
_DECODE_SHARE = 0.5  # of the fitted cost, as part of any load will have ended before a new answer does
_LEAST_SCALE = 0.4
_MOST_SCALE = 1.5  # more gives up reuse, and gains no time


class FittedLine:
    """A straight line through the latest few hundred points, by least squares.

    Attributes:
        slope: The last slope that stood out from the noise, or None.
        points: How many count, as older ones fade.
    """

    def __init__(self) -> None:
        self.slope: float | None = None
        self.points = self._mean_x = self._mean_y = 0.0
        self._xx = self._xy = self._yy = 0.0

    def add(self, x: float, y: float) -> None:
        self.points = self.points * _KEPT + 1
        from_x, from_y = x - self._mean_x, y - self._mean_y
        self._mean_x += from_x / self.points
        self._mean_y += from_y / self.points
        self._xx = self._xx * _KEPT + from_x * (x - self._mean_x)
        self._xy = self._xy * _KEPT + from_x * (y - self._mean_y)
        self._yy = self._yy * _KEPT + from_y * (y - self._mean_y)
        if self.points >= _FEWEST_POINTS and self._xy > 0 < self._xx:
            explained = self._xy**2 / self._xx
            if explained * (self.points - 2) > _LEAST_T**2 * (self._yy - explained):
                self.slope = self._xy / self._xx


class Speeds:
    """One model's speeds. A rate that the settings give overrides the one that is learned."""

    def __init__(self, settings: Settings) -> None:
        self.usual_answer = 0.0  # seconds, as a moving mean
        self._settings = settings
        self._first_token = FittedLine()
        self._whole_answer = FittedLine()
        self._decode = FittedLine()

    def note_first_token(self, prefill_tokens: float, seconds: float) -> None:
        """`prefill_tokens` is what the worker had to prefill when the request was sent, with the request's own."""
        self._first_token.add(prefill_tokens, seconds)

    def note_whole_answer(self, prefill_tokens: float, seconds: float) -> None:
        self._whole_answer.add(prefill_tokens, seconds)

    def note_answer(self, seconds: float) -> None:
        self.usual_answer += _NEWEST_SHARE * (seconds - self.usual_answer)

    def note_decode(self, decode_tokens: float, seconds: float) -> None:
        """`decode_tokens` were in the worker's running prompts when the answer began."""
        self._decode.add(decode_tokens, seconds)

    @property
    def prefill_rate(self) -> float:
        """In tokens a second."""
        if given := self._settings.prefill_tokens_per_second:
            return given
        slope = self._first_token.slope or self._whole_answer.slope
        return 1 / slope if slope else _DEFAULT_PREFILL_RATE

    @property
    def decay_rate(self) -> float:
        """The rate at which booked prefill is taken to get done. Where first tokens are seen, they end it instead."""
        given = self._settings.prefill_tokens_per_second
        if given is not None:
            return given
        return 0.0 if self._first_token.points else self._whole_answer_rate

    @property
    def unstreamed_rate(self) -> float:
        return self._settings.unstreamed_tokens_per_second or self.prefill_rate

    @property
    def decode_scale(self) -> float:
        """How much running prompts slow an answer, for the speed of prefill, where 1 is usual."""
        if self._settings.prefill_tokens_per_second is not None or not (
            self._decode.slope and self._first_token.slope
        ):
            return 1.0
        scale = _DECODE_SHARE * self._decode.slope / self._first_token.slope / _DECODE_COST
        return min(max(scale, _LEAST_SCALE), _MOST_SCALE)

    @property
    def _whole_answer_rate(self) -> float:
        return 1 / self._whole_answer.slope if self._whole_answer.slope else 0.0
