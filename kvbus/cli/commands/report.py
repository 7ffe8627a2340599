"""`kvbus report`: works out from its arguments where the figures are, and writes them in the form asked for."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from kvbus.analytics.audit.findings import Findings
    from kvbus.analytics.report import Report

_DEFAULT_ROUTER = "http://127.0.0.1:8090"


def run(
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE]...",
            help="Routers' URLs or saved .json reports, which add up; or a trace; or a replay's .toml file. "
            f"[default: {_DEFAULT_ROUTER}]",
        ),
    ] = None,
    bus: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help="Audit this bus instead, beside any router; repeat it for more."),
    ] = None,
    seconds: Annotated[
        float | None, Option(metavar="NUMBER", help="How long to audit the bus. [default: until Ctrl-C]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Replay with this setting, such as workers=4."),
    ] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the page, as one file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print all the figures as JSON.")] = False,
) -> None:
    """Say what the cache saved, why each other token missed, and what more cache would buy.

    Example: kvbus report http://router-1:8090 http://router-2:8090 --html report.html
    """
    sources = sources or []
    if bus and (sources or settings):
        raise KvbusError("--bus is a source of its own; leave out the other sources and --set")
    if seconds is not None and not bus:
        raise KvbusError("--seconds is the length of an audit; give --bus too, or leave it out")
    if html:
        _check_page_file(html)
    figures = _audit(bus, seconds) if bus else _read(sources, settings or [])
    # A long audit is lost neither to a full disk nor to a closed pipe.
    try:
        if html:
            _write_page(figures, html)
    finally:
        _print(figures, as_json=as_json)


def _check_page_file(path: Path) -> None:
    from kvbus.cli.outputs import check_outputs

    check_outputs([path], [])
    # `kvbus report --html trace.jsonl` is an easy slip.
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise KvbusError(f"--html would overwrite {path}; give another name, such as report.html")


def _write_page(figures: "Report | Findings", path: Path) -> None:
    from kvbus.analytics.page.document import saved_page

    try:
        path.write_text(saved_page(figures), encoding="utf-8")
    except OSError as error:
        raise KvbusError(f"cannot write {path}: {error.strerror}; give another file") from None
    _tell(f"wrote {path}")


def _print(figures: "Report | Findings", *, as_json: bool) -> None:
    import msgspec

    from kvbus.tools.report import summary

    if as_json:
        print(msgspec.json.format(msgspec.json.encode(figures)).decode())
    else:
        summary.show(figures)


def _audit(buses: list[str], seconds: float | None) -> "Findings":
    from kvbus.cli.process import bus_access, bus_address, serve
    from kvbus.cli.routing import check_seconds
    from kvbus.net.access import secret_from_environment
    from kvbus.tools.report.sources import from_buses

    if seconds is not None:
        check_seconds("--seconds", seconds)
    addresses = list(dict.fromkeys(map(bus_address, buses)))
    access = bus_access()
    secret = secret_from_environment()
    end = f"for {seconds:g} s" if seconds else "until Ctrl-C"
    found = []

    async def audit() -> None:
        findings = await from_buses(
            addresses,
            access,
            secret=secret,
            seconds=seconds,
            on_start=lambda workers: _tell(f"auditing {end}; workers on the bus: {workers}"),
        )
        found.append(findings)

    serve(audit())
    if not found:
        raise KvbusError("the audit was interrupted before it could sum up; stop it with one Ctrl-C")
    return found[0]


def _read(sources: list[str], settings: list[str]) -> "Report | Findings":
    simulated = [each for each in sources if not _is_router(each) and not each.lower().endswith(".json")]
    if not (simulated or settings):
        return _added_up(sources or [_DEFAULT_ROUTER])
    if len(sources) > 1:
        raise KvbusError(
            "only routers and saved reports add up; give one replay or one trace, "
            "or a folder that has several routers' traces"
        )
    if sources and not simulated:
        raise KvbusError("--set is for a replay; give a trace or a replay's .toml file")
    return _simulated(Path(sources[0]) if sources else None, settings)


def _is_router(source: str) -> bool:
    return "://" in source or (bool(re.fullmatch(r"[^/]+:\d+(/.*)?", source)) and not os.path.exists(source))


def _added_up(sources: list[str]) -> "Report | Findings":
    import asyncio

    from kvbus.analytics.merging import merge
    from kvbus.analytics.report import Report
    from kvbus.base.text import key_from_environment
    from kvbus.tools.report.sources import from_routers, from_saved_file, router_url

    urls = [router_url(source) for source in sources if _is_router(source)]
    found = [from_saved_file(Path(source)) for source in sources if not _is_router(source)]
    if urls:
        found += asyncio.run(from_routers(urls, key_from_environment("KVBUS_ROUTER_TOKEN")))
    if len(found) == 1:
        return found[0]
    reports = [each for each in found if isinstance(each, Report) and each.source == "router"]
    if len(reports) < len(found):
        raise KvbusError("only routers' reports add up; give that of an audit, a trace or a replay alone")
    # A router's start tells it from any other, under whatever address or file it came.
    latest = {
        (report.start or id(report), report.routers): report
        for report in sorted(reports, key=lambda report: report.end)
    }
    if len(latest) < len(reports):
        _tell("a router is given more than once, and is counted once")
    return merge(list(latest.values()))


def _simulated(path: Path | None, settings: list[str]) -> "Report":
    from kvbus.cli.commands.replay import read_spec
    from kvbus.replay.runner import replay, report_of_trace

    is_config = path is not None and path.suffix.lower() == ".toml"
    if path and not (is_config or settings):
        return report_of_trace(path, _tell)
    flags = {} if is_config or not path else {"trace": str(path)}
    spec = read_spec(path if is_config else None, flags, settings)
    policy = "kv" if "kv" in spec.policies else next(iter(spec.policies))
    spec = replace(spec, policies={policy: spec.policies[policy]})
    report = replay(spec, records=False, warn=_tell)[policy].report
    report.notes.append(f"The policy was {policy}, and the seed {spec.seed}.")
    return report


def _tell(text: str) -> None:
    print(f"kvbus: {text}", file=sys.stderr, flush=True)
