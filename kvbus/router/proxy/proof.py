"""Compares each prediction with what the engine says that it reused. No I/O."""

import json
import re
from typing import Any, Literal, NamedTuple

_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')
_TAIL = 16 << 10

Verdict = Literal["agrees", "template", "too_high", "too_low"]


class Tail:
    """The end of a response, whole or streamed, which is where engines put `usage`."""

    def __init__(self) -> None:
        self._kept = bytearray()

    def add(self, chunk: bytes) -> None:
        self._kept += chunk[-_TAIL:]
        del self._kept[:-_TAIL]

    def usage(self) -> dict[str, Any] | None:
        # Inside a JSON string its quotes would be escaped, so generated text cannot pass for it.
        ends = [found.end() for found in _USAGE.finditer(self._kept)]
        if not ends:
            return None
        try:
            return dict(json.JSONDecoder().raw_decode(self._kept[ends[-1] :].decode())[0])
        except (ValueError, RecursionError):
            return None


class Comparison(NamedTuple):
    length: int  # of the prompt, as the router tokenized it
    predicted: int
    block_size: int
    prompt_tokens: int  # this and the next are the engine's
    cached_tokens: int

    @property
    def verdict(self) -> Verdict:
        # Some engines count part blocks too.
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
