"""Compares the cache hit that the router predicted with the one that the engine reports. No I/O."""

from typing import Literal, NamedTuple

from kvbus.plugin import Body
from kvbus.router.core.errors import PluginFailed
from kvbus.router.core.fleet import FleetWorker
from kvbus.router.core.request import ClientRequest

_KEPT_BYTES = 16 << 10

Verdict = Literal["agrees", "template", "too_high", "too_low"]


class ResponseEnd:
    """Keeps the last bytes of a response as it passes, because that is where engines put `usage`."""

    def __init__(self) -> None:
        self._kept = bytearray()

    def add(self, chunk: bytes) -> None:
        self._kept += chunk[-_KEPT_BYTES:]
        del self._kept[:-_KEPT_BYTES]

    def __bytes__(self) -> bytes:
        return bytes(self._kept)


class Comparison(NamedTuple):
    """The router's figures for one request, beside the engine's."""

    length: int  # of the prompt, as the router tokenized it
    predicted: int
    block_size: int
    prompt_tokens: int  # this and the next are the engine's
    cached_tokens: int

    @property
    def verdict(self) -> Verdict:
        # Some engines also count the cached part of a block, so a difference of under one block is none.
        if abs(self.cached_tokens - self.predicted) < max(self.block_size, 1):
            return "agrees"
        if self.prompt_tokens != self.length:
            return "template"
        return "too_high" if self.predicted > self.cached_tokens else "too_low"

    def __str__(self) -> str:
        if self.verdict == "template":
            cause = (
                f"the engine's prompt has {self.prompt_tokens} tokens and the router's has {self.length}, "
                "so their chat templates or tokenizers differ; give them the same"
            )
        else:
            cause = "the prompts are of one length, so the index was stale; see the worker in GET /workers"
        return f"{self.predicted} cached tokens were predicted and {self.cached_tokens} reported: {cause}"


def compare(
    request: ClientRequest, worker: FleetWorker, length: int, predicted: int, usage: Body
) -> Comparison | None:
    """Return None if the response's `usage` does not say how many tokens were cached.

    The request's listener for this engine, if it has one, is told the prompt's length first.
    """
    engine = worker.description.engine
    dialect, prompt_tokens = request.dialect(engine), usage.get("prompt_tokens")
    try:
        if prompt_tokens is None or not dialect.call("reports_hit", request.body):
            return None
        cached = dialect.call("cached_tokens", usage)
    except PluginFailed:
        return None
    if type(prompt_tokens) is int and (listener := request.length_listeners.get(engine)):
        listener(prompt_tokens)
    # Every engine leaves the figure out unless it is told to report it, and some also do when it is 0.
    worker.reports_hits |= cached is not None
    cached = 0 if cached is None and worker.reports_hits else cached
    if not all(type(figure) is int and 0 <= figure < 2**32 for figure in (prompt_tokens, cached)):
        return None
    return Comparison(length, predicted, worker.description.block_size, prompt_tokens, cached)
