import json
from itertools import zip_longest
from typing import Annotated, Any

from typer import Argument, Option

from kvbus.base.errors import KvbusError


def run(
    tokens: Annotated[
        list[str], Argument(metavar="TOKEN...", help="Token ids, or - to read standard input.")
    ],
    model: Annotated[str, Option(help="The model's name, as the bridge publishes it.")],
    block_size: Annotated[int, Option(min=1, max=2**24, help="Tokens in a block.")] = 16,
    adapter: Annotated[str | None, Option(help="The LoRA adapter's name.")] = None,
    salt: Annotated[str | None, Option(help="The cache salt.")] = None,
    media: Annotated[list[str] | None, Option(metavar="ID@OFFSET[+LENGTH]", help="A media item.")] = None,
    engine: Annotated[str | None, Option(help="Also show this engine's native hashes.")] = None,
    option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of that engine.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a prompt's canonical hashes, one for each whole block.

    Example: kvbus hash --model org/model --block-size 4 1 2 3 4 5 6 7 8
    """
    from kvbus.base import settings
    from kvbus.base.hashing import block_hashes
    from kvbus.cli.prompts import read_options, read_prompt
    from kvbus.net.access import secret_from_environment
    from kvbus.plugin.registry import installed

    prompt = read_prompt(tokens, adapter, salt, media or ())
    if len(prompt.tokens) < block_size:
        raise KvbusError(
            f"{len(prompt.tokens)} tokens do not fill a block of {block_size}; lower --block-size"
        )
    secret = secret_from_environment()
    try:
        hashes = block_hashes(prompt.tokens, block_size, model, adapter, salt, prompt.media, secret)
    except ValueError as error:
        raise KvbusError(str(error)) from None
    columns: dict[str, list[Any]] = {
        "tokens": [block_size * (n + 1) for n in range(len(hashes))],
        "canonical": [f"{value:016x}" for value in hashes],
    }
    if engine:
        plugin = installed().engine(engine)
        options = settings.convert(read_options(option or ()), plugin.options, "--option")
        columns["native"] = list(plugin.native_hashes(prompt, block_size, options))
    elif option:
        raise KvbusError("--option is for an engine's native hashes; add --engine")

    if as_json:
        print(json.dumps(columns))
        return
    rows = [list(columns), *zip_longest(*columns.values(), fillvalue="-")]
    for length, canonical, *native in rows:
        print(f"{length:>6}  {canonical:16}  {' '.join(map(str, native))}".rstrip())
