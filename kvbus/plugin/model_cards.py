"""Reads a server's /v1/models."""

from kvbus.plugin.engine import Http


async def models_owner(http: Http) -> str | None:
    """Return the `owned_by` of the server's first model, where each engine puts its own name, if it has one."""
    listing = await http.json("/v1/models") or {}
    owners = (card.get("owned_by") for card in listing.get("data", ()))
    return next((str(owner) for owner in owners if owner), None)
