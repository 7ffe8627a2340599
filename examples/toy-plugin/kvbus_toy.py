"""The kvbus plugin for Toy, a made-up engine. docs/guides/plugin.md walks through it."""

import msgspec

from kvbus.plugin import (
    Batch,
    Deployment,
    Engine,
    Http,
    KvbusError,
    Ledger,
    Need,
    PollSource,
    RecordingHeader,
    Scope,
    Tokens,
    Translator,
    hookimpl,
)


class Options(msgspec.Struct, frozen=True):
    block_size: int = 16


class Stored(msgspec.Struct, tag="stored"):
    number: int
    block: int
    parent: int | None
    tokens: list[int]
    salt: str | None


class Evicted(msgspec.Struct, tag="evicted"):
    number: int
    block: int


class ToyTranslator(Translator[Options]):
    def __init__(self, options: Options, ledger: Ledger) -> None:
        super().__init__(options, ledger)
        ledger.group(0, options.block_size, Need.every_block())

    def apply(self, event: Stored | Evicted) -> None:
        if isinstance(event, Stored):
            tokens, scope = Tokens(event.tokens), Scope(salt=event.salt)
            self.ledger.name([event.block], tokens, self.options.block_size, parent=event.parent, scope=scope)
            self.ledger.hold([event.block])
        else:
            self.ledger.drop([event.block])


class Toy(Engine[Options]):
    name = "toy"
    options = Options

    async def discover(self, http: Http, options: Options) -> Deployment[Options]:
        info = await http.json("/info")
        if info is None:
            raise KvbusError("the URL has no /info; give the root of a Toy server")
        return Deployment(Options(info["block_size"]), [info["model"]], [PollSource(f"{http.url}/events")])

    def decode(self, payload: bytes) -> list[Batch]:
        events = msgspec.json.decode(payload, type=list[Stored | Evicted])
        return [Batch(event, sequence=event.number) for event in events]

    def translator(self, options: Options, ledger: Ledger) -> ToyTranslator:
        return ToyTranslator(options, ledger)

    def recorded_options(self, header: RecordingHeader) -> Options:
        return Options(header.block_size)


@hookimpl
def kvbus_engine() -> Toy:
    return Toy()
