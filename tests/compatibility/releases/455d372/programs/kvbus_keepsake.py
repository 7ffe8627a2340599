"""An engine plugin written to the docs of 455d372. It stands for other people's plugins, so it is never updated.

Keepsake is a made-up engine whose routes and fields are unlike any real one's, so the router can serve it only
through this dialect and this hand-off.
"""

import msgspec

from kvbus.plugin import (
    Batch,
    Deployment,
    Dialect,
    Engine,
    EngineLoad,
    HandOff,
    Need,
    PollSource,
    Scope,
    Tokens,
    Translator,
    api_of,
    as_chat,
    hookimpl,
)


class Options(msgspec.Struct, frozen=True):
    block_size: int = 16
    dock: int = 0


class Tickets(HandOff):
    fields = ("ticket",)
    headers = ("X-Ticket",)

    def splits(self, path, body):
        return path == "/v1/completions" and not body.get("whole")

    def decodes_alone(self, path, body):
        return body.get("whole") != "never"

    def settings(self, options):
        return {"dock": options.dock}

    def prefill(self, body, worker):
        return {"dock": worker.settings["dock"], "stream": None}

    def decode(self, body, prefill, answer):
        return {"ticket": f"{answer['ticket']} at dock {prefill['dock']}"}

    def decode_headers(self, decode):
        return {"X-Ticket": decode["ticket"]}

    def finished(self, body, answer):
        return '{"finished": "early"}' if body.get("max_tokens") == 1 else None

    def lease_seconds(self, worker):
        return 600


class KeepsakeDialect(Dialect):
    apis = ("completions", "chat", "messages")
    routes = ("/ponder",)
    hand_off = Tickets()

    def spell(self, body, model, adapter, adapters):
        if adapter and adapter not in adapters:
            return None
        return {"model": model, "charm": adapter, "api": api_of(body)}

    def prompt_ids(self, body):
        return body.get("ids")

    def render(self, body):
        return "/rehearse" if api_of(body) == "chat" else None

    def rendered(self, answer):
        return answer["pieces"], ()

    def tokenize(self, body):
        if api_of(body) == "messages":
            return "/split", {"messages": as_chat(body)["messages"]}
        return ("/split", {"prompt": body["prompt"]}) if api_of(body) == "completions" else None

    def tokens(self, answer):
        return answer["pieces"]

    def reads_cache(self, body):
        return not body.get("fresh")

    def reports_hit(self, body):
        return not body.get("quiet")

    def cached_tokens(self, usage):
        return usage["kept"]


class KeepsakeTranslator(Translator[Options]):
    def __init__(self, options, ledger):
        super().__init__(options, ledger)
        ledger.group(0, options.block_size, Need.every_block())

    def apply(self, event):
        scope = Scope(adapter=event["charm"], salt=event["salt"])
        self.ledger.name(
            event["blocks"], Tokens(event["tokens"]), self.options.block_size, parent=None, scope=scope
        )
        self.ledger.hold(event["blocks"], counted=False)


class Keepsake(Engine[Options]):
    name = "keepsake"
    options = Options
    dialect = KeepsakeDialect()

    async def discover(self, http, options):
        about = await http.json("/about")
        sources = [PollSource(f"{http.url}/events")]
        return Deployment(Options(dock=about["dock"]), [about["model"]], sources, ["sql"], role=about["role"])

    async def load(self, http):
        return {0: EngineLoad(running=0, waiting=0)}

    def decode(self, payload):
        return [Batch(event, sequence=event["number"]) for event in msgspec.json.decode(payload)]

    def translator(self, options, ledger):
        return KeepsakeTranslator(options, ledger)


@hookimpl
def kvbus_engine():
    return Keepsake()
