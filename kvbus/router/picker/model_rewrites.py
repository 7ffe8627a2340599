"""Changes the model that a request asks for, as its pool's InferenceModelRewrites or its headers say. No I/O."""

import json
import random
from collections.abc import Mapping

from kvbus.router.fleet.fleet import Fleet
from kvbus.stream.messages import ModelRewrite

_HEADERS = ("x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite")  # the second is its older name


class RequestRewrite:
    """One request's rewrite. It gives the same target however often it is asked.

    Attributes:
        asked: The name that the client gave, if it has been changed.
    """

    def __init__(self, fleet: Fleet, headers: Mapping[str, str]) -> None:
        self.asked = ""
        self._fleet = fleet
        self._target = next((name for header in _HEADERS if (name := headers.get(header, "").strip())), None)

    def __call__(self, asked: str) -> str:
        """`asked` is empty if the body names no model."""
        if self._target is None:
            rule = self._rule_for(asked)
            names, weights = zip(*rule.targets, strict=True) if rule else ((asked,), (1,))
            self._target = random.choices(names, weights)[0]
        if self._target != asked:
            self.asked = asked
        return self._target

    def _rule_for(self, asked: str) -> ModelRewrite | None:
        fleet = self._fleet
        exact = (rule for pool in fleet.pools for rule in pool.rewrites if asked in rule.names)
        # A picker may serve other engines too, and a pool's rule for all names must not take their requests.
        is_known = asked in fleet.models or asked in fleet.adapters
        own = (pool for pool in fleet.pools if asked in pool.models or not is_known)
        generic = (rule for pool in own for rule in pool.rewrites if not rule.names)
        return next(exact, None) or next(generic, None)


class ResponseRewrite:
    """Gives a response's `model` the name that the client asked for. Inside a JSON string, quotes are escaped."""

    def __init__(self, served: str, asked: str) -> None:
        self._spellings = [
            f'"model":{gap}{json.dumps(served, ensure_ascii=False)}'.encode() for gap in ("", " ")
        ]
        self._wanted = f'"model":{json.dumps(asked)}'.encode()
        self._held = b""

    def rewritten(self, piece: bytes, *, last: bool) -> bytes:
        """The end of a piece is held back if the field may go on in the next."""
        text = self._held + piece
        stop = len(text)
        if not last and not text.endswith(b"\n"):
            stop = max(stop - len(self._spellings[-1]), 0)
            for spelling in self._spellings:
                if (found := text.rfind(spelling)) >= 0:
                    stop = max(stop, found + len(spelling))
        self._held = text[stop:]
        text = text[:stop]
        for spelling in self._spellings:
            text = text.replace(spelling, self._wanted)
        return text
