"""Finds policies by name, among the built-in ones and those of plugins."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from kvbus.base.errors import KvbusError
from kvbus.base.plugins import Catalog, Plugins, check_named_struct, installed_plugins
from kvbus.base.settings import convert, suggest
from kvbus.selection.policy import BUILT_IN, Policy


def policy_catalog(plugins: Plugins) -> Catalog[type[Policy]]:
    """The policies that these plugins add through the hook `kvbus_policy`."""
    return Catalog(
        plugins,
        "kvbus_policy",
        lambda given, taken: check_named_struct(given, Policy, "costs", {*BUILT_IN, *taken}),
    )


@cache
def installed_policies() -> Catalog[type[Policy]]:
    return policy_catalog(installed_plugins())


def policies() -> dict[str, type[Policy]]:
    """Return every policy's class by its name: the built-in ones, and those of installed plugins."""
    return BUILT_IN | installed_policies().added


def make_policy(name: str = "kv", options: Mapping[str, Any] | None = None) -> Policy:
    """Create a policy from its name and options.

    Args:
        name: One of the names in `policies()`. Case is ignored.
        options: Values for the policy's fields. Those that are left out keep their defaults.

    Raises:
        KvbusError: The name is unknown, or an option is unknown or has a bad value.
    """
    key = name.strip().lower()
    known = BUILT_IN if key in BUILT_IN else policies()
    if key not in known:
        raise KvbusError(f"unknown policy `{name}`; {suggest(key, known)}")
    return convert(options or {}, known[key], f"policy `{key}`")
