"""Reads a server's /v1/models."""

from collections.abc import Iterable, Mapping
from typing import Any

from kvbus.plugin.engine import Http


async def models_owner(http: Http) -> str | None:
    """Return the `owned_by` of the server's first model, where each engine puts its own name, if it has one."""
    listing = await http.json("/v1/models") or {}
    owners = (card.get("owned_by") for card in listing.get("data", ()))
    return next((str(owner) for owner in owners if owner), None)


def context_length_in(cards: Iterable[Mapping[str, Any]]) -> int:
    """Return the `max_model_len` of the first of these cards that has one, or else 0."""
    lengths = (card.get("max_model_len") for card in cards)
    return next((length for length in lengths if type(length) is int and 0 < length < 2**31), 0)
