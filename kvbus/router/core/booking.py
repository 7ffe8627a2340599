"""What the router keeps of one leg of a request while a worker serves it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvbus.router.core.apis import Api
from kvbus.router.core.dispatch import Dispatcher
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.hit_check import Comparison
from kvbus.router.core.outcomes import Outcome, OutcomeRecorder
from kvbus.router.core.plugin_guards import dialect_of


@dataclass(slots=True)
class Figures:
    """What became of a request, for an access log. A field is None if it is not known. Times are in seconds."""

    model: str | None = None
    adapter: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    tries: int = 0
    outcome: Outcome | None = None
    prompt_tokens: int | None = None
    predicted_tokens: int | None = None
    reported_tokens: int | None = None
    tokenize_seconds: float | None = None
    first_token_seconds: float | None = None


class Booking(NamedTuple):
    """A request's load on one worker. It holds none of the prompt."""

    id: str
    worker: FleetWorker
    api: Api
    dispatcher: Dispatcher
    outcomes: OutcomeRecorder
    predicted: int  # cached tokens
    length: int | None  # of the tokenized prompt, if the engine's hit can be compared with the prediction
    length_listeners: Sequence[Callable[[int], None]]

    def note_usage(self, usage: Mapping[str, Any], figures: Figures) -> None:
        """Compare the engine's figures for the prompt with the router's. It may raise PluginFailed."""
        if not is_count(usage.get("prompt_tokens")):
            return
        described = self.worker.description
        figures.prompt_tokens = prompt_tokens = usage["prompt_tokens"]
        cached = dialect_of(described.engine, self.api.name).call("cached_tokens", usage)
        figures.reported_tokens = cached if is_count(cached) else None
        if figures.reported_tokens is not None:
            self.dispatcher.selector.report_hit(self.id, prompt_tokens, figures.reported_tokens)
        if self.length is None or not (cached is None or is_count(cached)):
            return
        for listener in self.length_listeners:
            listener(prompt_tokens)
        comparison = Comparison(self.length, self.predicted, described.block_size, prompt_tokens, cached or 0)
        self.outcomes.record_hit(self.worker, comparison, reported=cached is not None)


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32
