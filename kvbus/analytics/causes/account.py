"""What the cache did for one request."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvbus.analytics.report import SCALES, Cause, Part

_Tokens = Annotated[int, Meta(ge=0, le=2**53)]


class Change(Struct, frozen=True, gc=False):
    """Where a prompt differs from its conversation's last one.

    Attributes:
        message: The index of the message, if the part is one.
        offset: The tokens before the change, in whole blocks. It is more if another prompt has had the same change,
            as when many conversations get the same new date.
        earlier_tokens: The length of that last prompt.
    """

    part: Part
    message: int | None
    offset: _Tokens
    earlier_tokens: _Tokens


class Account(Struct, frozen=True, gc=False, omit_defaults=True):
    """One request's share of `kvbus.analytics.report.Totals`. A router's trace stores it under these names.

    Attributes:
        basis: Where `cached_tokens` is from. With "none", nothing is known and the counts are 0.
        misses: The causes that have any tokens.
        curve: The cached tokens at each of the report's `SCALES`, if they are known.
        change: Set if any token missed because the prompt changed.
    """

    basis: Literal["usage", "prediction", "none"]
    prompt_tokens: _Tokens
    cached_tokens: _Tokens
    best_cached_tokens: _Tokens
    misses: dict[Cause, _Tokens]
    curve: Annotated[Sequence[_Tokens], Meta(min_length=len(SCALES), max_length=len(SCALES))] = ()
    change: Change | None = None


UNCOUNTED = Account("none", prompt_tokens=0, cached_tokens=0, best_cached_tokens=0, misses={})


def unexplained(prompt_tokens: int, cached_tokens: int) -> Account:
    """The account of a request of which only the engine's figures are known."""
    missed = prompt_tokens - cached_tokens
    return Account(
        "usage", prompt_tokens, cached_tokens, cached_tokens, {"unknown": missed} if missed else {}
    )
