"""A doubt is a hit rule that an engine may have, and that none of its events would show.

A translator raises one with `Ledger.doubt`, and the worker is not `exact` while it stands. The translator withdraws
it once an option, the server's settings or a tap gives the answer. The bridge also sets it aside once the engine has
reported hits that the rule would have changed.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from kvbus.base.terms import Tier

Errs: TypeAlias = Literal["high", "low"]  # the direction in which answers may be wrong

_HITS_TO_TRUST_A_RELEASE = 32
_REMEDY = "so it has a rule that its events do not show; `kvbus doctor --probe` may find it"
# The bridge raises these when reported hits keep differing. They are ordinary caveats, so a checkpoint keeps them.
CONTRADICTED: dict[Errs, str] = {
    "high": f"the engine keeps reporting smaller hits than were predicted, {_REMEDY}",
    "low": f"the engine keeps reporting larger hits than were predicted, {_REMEDY}",
}


class AgreedHit(NamedTuple):
    """A request for which the engine reported the cache hit that kvbus had predicted.

    Attributes:
        prompt_tokens: The length of the prompt.
        cached_tokens: The hit, in whole blocks. It is over 0.
        tier: The slowest tier that the hit needed.
        block_size: The tokens between the positions at which the worker can resume.
    """

    prompt_tokens: int
    cached_tokens: int
    tier: Tier
    block_size: int

    @property
    def leaves_one_token(self) -> bool:
        """Whether the engine computed only the prompt's last token, so that it can have held back no more."""
        return self.prompt_tokens - self.cached_tokens == 1


@dataclass(frozen=True)
class Doubt:
    """A rule that the engine may have.

    Attributes:
        errs: The direction in which answers are wrong if it does.
        reason: What is published meanwhile, in the form "cause; remedy". It also identifies the doubt.
        disproved_by: Whether the rule would certainly have changed this hit. None if no hit can tell.
        hits_needed: How many such hits settle the doubt.
    """

    errs: Errs
    reason: str
    disproved_by: Callable[[AgreedHit], bool] | None = None
    hits_needed: int = 3


class CheckedReleases:
    """The doubts about a release that is newer than any that a plugin was checked against.

    Args:
        engine: The engine's name, as its users write it.
        newest: The newest release that was checked, such as "1.0.1".

    Attributes:
        doubts: One for each direction, as a new rule could go either way.
    """

    def __init__(self, engine: str, newest: str) -> None:
        self._newest = _numbers(newest)
        self.doubts = tuple(
            Doubt(
                errs,
                f"this {engine} is newer than {newest}, the last that was checked, so answers may be too {errs} "
                f'until its reported hits agree; upgrade the plugin, or set `version = "{newest}"`',
                disproved_by=lambda _hit: True,
                hits_needed=_HITS_TO_TRUST_A_RELEASE,
            )
            for errs in ("high", "low")
        )

    def exclude(self, version: str | None) -> bool:
        """Return whether `version` is known, and is newer than all of them."""
        return _numbers(version or "") > self._newest


def _numbers(version: str) -> tuple[int, ...]:
    found = re.search(r"(\d{1,9})\.(\d{1,9})(?:\.(\d{1,9}))?", version)
    return tuple(int(number or 0) for number in found.groups()) if found else ()
