import sys

from typer import Exit


def run() -> None:
    """List the installed plugins and their options. Exits with 1 if one is refused.

    Example: kvbus plugins
    """
    import msgspec

    from kvbus.plugin.registry import installed
    from kvbus.replay.scaling import installed_scalers
    from kvbus.selection.catalog import installed_policies

    def show(title: str, package: str, options: type[msgspec.Struct]) -> None:
        names = ", ".join(field.encode_name for field in msgspec.structs.fields(options))
        print(f"{title}  ({package})\n  options: {names or 'none'}")

    engines, policies, scalers = installed(), installed_policies(), installed_scalers()
    for name, engine in sorted(engines.added.items()):
        show(name, engines.packages[name], engine.options)
    for name, policy in sorted(policies.added.items()):
        show(f"policy {name}", policies.packages[name], policy)
    for name, scaler in sorted(scalers.added.items()):
        show(f"scaler {name}", scalers.packages[name], scaler)
    if not engines.added:
        print(
            "No engine plugin is installed. In a kvbus checkout, install one: pip install './plugins/NAME[bridge]'"
        )
    # Every catalog lists a plugin that could not be loaded at all, so repeats are dropped.
    reasons = dict.fromkeys(
        [*engines.refused.values(), *policies.refused.values(), *scalers.refused.values()]
    )
    for reason in reasons:
        print(f"kvbus: {reason}", file=sys.stderr)
    raise Exit(int(bool(reasons)))
