import sys

from typer import Exit


def run() -> None:
    """List the installed plugins and their options. Exits with 1 if one is refused.

    Example: kvbus plugins
    """
    import msgspec

    from kvbus.plugin.registry import installed

    registry = installed()
    listed = [(name, one.engine.options, one.package) for name, one in sorted(registry.engines.items())]
    listed += [(f"policy {name}", *added) for name, added in sorted(registry.policies.items())]
    listed += [(f"scaler {name}", *added) for name, added in sorted(registry.scalers.items())]
    for name, kind, package in listed:
        options = ", ".join(field.encode_name for field in msgspec.structs.fields(kind))
        print(f"{name}  ({package})\n  options: {options or 'none'}")
    if not registry.engines:
        print(
            "No engine plugin is installed. In a kvbus checkout, install one or all: pip install ./plugins/*"
        )
    for reason in registry.refused.values():
        print(f"kvbus: {reason}", file=sys.stderr)
    raise Exit(int(bool(registry.refused)))
