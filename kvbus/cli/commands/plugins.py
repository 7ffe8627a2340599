import sys

from typer import Exit


def run() -> None:
    """List the installed engine plugins and their options. Exits with 1 if one is refused.

    Example: kvbus plugins
    """
    import msgspec

    from kvbus.plugin.registry import installed

    registry = installed()
    for name, (engine, package) in sorted(registry.engines.items()):
        options = ", ".join(field.encode_name for field in msgspec.structs.fields(engine.options))
        print(f"{name}  ({package})\n  options: {options or 'none'}")
    if not registry.engines:
        print("No plugin is installed. Install one from a kvbus checkout: pip install ./plugins/ENGINE")
    for reason in registry.refused.values():
        print(f"kvbus: {reason}", file=sys.stderr)
    raise Exit(int(bool(registry.refused)))
