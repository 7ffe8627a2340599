"""Policies by name: ours, and those of plugins."""

from collections.abc import Mapping
from typing import Any

from kvbus.errors import KvbusError
from kvbus.selection.policy import BUILT_IN, Policy
from kvbus.settings import convert, suggest


def policies() -> dict[str, type[Policy]]:
    from kvbus.plugin.registry import installed  # which imports this package

    return BUILT_IN | {name: added.kind for name, added in installed().policies.items()}


def make_policy(name: str = "kv", options: Mapping[str, Any] | None = None) -> Policy:
    """Raises KvbusError for an unknown name, or an option that the policy does not take."""
    key = name.strip().lower()
    known = BUILT_IN if key in BUILT_IN else policies()
    if key not in known:
        raise KvbusError(f"unknown policy `{name}`; {suggest(key, known)}")
    return convert(options or {}, known[key], f"policy `{key}`")
