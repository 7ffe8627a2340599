"""A plugin written for kvbus 0.1.0. It stands for other people's plugins, so it is never updated.

Relic is a made-up engine whose events look like vLLM's. Each method of its dialect differs from the base
class's, so that a test can tell that it was called.
"""

import msgspec

from kvbus.plugin import (
    Batch,
    Deployment,
    Dialect,
    Engine,
    KvbusError,
    Need,
    Scope,
    Tier,
    Tokens,
    Translator,
    ZmqSource,
    hookimpl,
    reachable,
)
from kvbus.replay import Scaler
from kvbus.selection import Policy


class Options(msgspec.Struct, frozen=True):
    block_size: int = 16


class RelicDialect(Dialect):
    adapter_field = "relic_adapter"

    def adapter(self, value):
        if not isinstance(value, dict):
            raise KvbusError("must be an object with a name")
        return value["name"], None

    def spell(self, body, model, adapter, adapters):
        if adapter and adapter not in adapters:
            return None
        return {"model": adapter or model, "relic_base": model}

    def tokenize(self, body):
        return "/tokenize", {"relic_text": body["prompt"]}

    def tokens(self, answer):
        return answer["tokens"]["ids"]

    def reads_cache(self, body):
        return not body.get("relic_fresh")

    def cached_tokens(self, usage):
        return usage["prompt_tokens_details"]["cached_tokens"] + 1  # Relic leaves its start token out


class RelicTranslator(Translator[Options]):
    def __init__(self, options, ledger):
        super().__init__(options, ledger)
        ledger.group(0, options.block_size, Need.every_block())
        ledger.reserve = max(ledger.reserve, 1)

    def apply(self, events):
        for event in events:
            hashes, scope = event["block_hashes"], Scope(adapter=event["lora_name"])
            tokens, parent = Tokens(event["token_ids"]), event["parent_block_hash"]
            self.ledger.name(hashes, tokens, self.options.block_size, parent=parent, scope=scope)
            self.ledger.hold(hashes, 0, Tier.GPU, counted=False)

    def configure(self, options):
        self.options = options

    def learn(self, scope, adapter_id):
        pass

    def save(self):
        return None

    def restore(self, saved):
        pass


class Relic(Engine[Options]):
    name = "relic"
    options = Options
    dialect = RelicDialect()

    async def discover(self, http, options):
        cards, source = (await http.json("/v1/models"))["data"], (await http.json("/kv_event_sources"))["0"]
        return Deployment(
            options,
            [card["id"] for card in cards if "parent" not in card],
            [ZmqSource(reachable(source["endpoint"], http.url), source["replay_endpoint"])],
            [card["id"] for card in cards if "parent" in card],
        )

    def decode(self, payload):
        _, events, rank = msgspec.msgpack.decode(payload)
        return [Batch(events, rank)]

    def translator(self, options, ledger):
        return RelicTranslator(options, ledger)

    def reload(self, options):
        return options


class Favourite(Policy):
    name = "favourite"
    worker: str = ""

    def costs(self, candidates):
        return [0.0 if candidate.worker.name == self.worker else 1.0 for candidate in candidates]


class Fixed(Scaler):
    name = "fixed"
    size: int = 1

    def workers(self, history):
        return max(self.size, history[-1].workers + history[-1].starting)


@hookimpl
def kvbus_engine():
    return Relic()


@hookimpl
def kvbus_policy():
    return Favourite


@hookimpl
def kvbus_scaler():
    return Fixed
