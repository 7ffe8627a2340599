from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kvbus.base.errors import KvbusError
from kvbus.bus import DEFAULT_ADDRESS
from kvbus.cli.options import Config, Engines, Poll


def run(
    workers: Engines = None,
    config: Config = None,
    bus: Annotated[
        str | None,
        Option(metavar="ADDRESS", help=f"A bus to examine. Default, with no engines: {DEFAULT_ADDRESS}."),
    ] = None,
    probe: Annotated[
        bool, Option("--probe", help="Send each worker a short prompt twice, and check the prediction.")
    ] = False,
    poll: Poll = False,
    model: Annotated[str | None, Option(metavar="NAME", help="The model that your router asks for.")] = None,
    tokens: Annotated[
        str | None, Option(metavar="IDS", help="A prompt to explain: token ids, or - for standard input.")
    ] = None,
    request: Annotated[
        Path | None,
        Option(metavar="FILE", help="An OpenAI request to explain, or to compare with --tokens."),
    ] = None,
    adapter: Annotated[str | None, Option(metavar="NAME", help="The prompt's LoRA adapter.")] = None,
    salt: Annotated[str | None, Option(help="The prompt's cache salt.")] = None,
    media: Annotated[
        list[str] | None, Option(metavar="ID@OFFSET", help="A media item in the prompt.")
    ] = None,
    wait: Annotated[
        float,
        Option(min=0.1, max=3600, metavar="SECONDS", help="How long to wait for connections and events."),
    ] = 3.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each finding.")] = False,
) -> None:
    """Say what is wrong with an engine, a config or a bus, and how to fix it.

    Exits with 1 if it finds a fault.

    Example: kvbus doctor ENGINE=http://gpu-1:8000 --probe
    """
    import asyncio
    import logging

    import msgspec

    from kvbus.bridge.config import load
    from kvbus.cli.process import bus_access, bus_address
    from kvbus.cli.prompts import read_prompt
    from kvbus.net.access import secret_from_environment
    from kvbus.tools.doctor.examine import DoctorOptions, examine_bus, examine_engines
    from kvbus.tools.doctor.findings import render
    from kvbus.tools.doctor.prompts import read_request

    logging.getLogger("kvbus").setLevel(logging.ERROR)  # a consumer's warnings come back as findings
    for name in ("kvbus.doctor", "kvbus.plugins"):
        logging.getLogger(name).setLevel(logging.WARNING)
    body = read_request(request) if request else None
    if body and not salt and isinstance(body.get("cache_salt"), str):
        salt = body["cache_salt"]
    prompt = read_prompt([tokens or ""], adapter, salt, media or ())
    if not (prompt.tokens or body) and (tokens is not None or adapter or salt or media):
        raise KvbusError("there is no prompt to explain; give token ids as --tokens, or a --request")
    options = DoctorOptions(model=model, prompt=prompt, request=body, probe=probe, poll=poll, wait=wait)

    bridge = load(config, workers or ()) if workers or config else None
    address = bus_address(bus or DEFAULT_ADDRESS) if bus or not bridge else None
    findings = asyncio.run(examine_engines(bridge, options)) if bridge else []
    if address:
        secret = secret_from_environment() or (bridge.secret if bridge else b"")
        findings += asyncio.run(examine_bus(address, bus_access(), secret, options))
    findings = list(dict.fromkeys(findings))
    if as_json:
        print(msgspec.json.Encoder().encode_lines(findings).decode(), end="")
    else:
        print(render(findings))
    raise Exit(int(any(finding.level == "fault" for finding in findings)))
