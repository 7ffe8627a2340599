"""SGLang as the bridge sees it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvbus.plugin import Batch, Engine, KvbusError, Ledger, Prompt, RecordingHeader, Translator, hookimpl
from kvbus_sglang import discovery, events, load, native_hash, server_info, tap_translator
from kvbus_sglang.dialect import SglangDialect
from kvbus_sglang.options import Options
from kvbus_sglang.translator import SglangTranslator


class Sglang(Engine[Options]):
    name = "sglang"
    options = Options
    dialect = SglangDialect()
    checkpoint_ignores = frozenset(
        {"storage", "flexkv", "node_hosts", "layout_unknown", "adapter_ids", "unknown_hit_rule", "elastic_ep"}
        | {"bootstrap_host", "bootstrap_port", "hides_adapter_loads", "tap"}
    )

    recognizes = staticmethod(discovery.recognizes)
    discover = staticmethod(discovery.discover)
    load = staticmethod(load.read)

    def decode(self, payload: bytes) -> tuple[Batch]:
        return (
            tap_translator.decode(payload) if tap_translator.is_from_tap(payload) else events.decode(payload),
        )

    def translator(self, options: Options, ledger: Ledger) -> Translator[Options]:
        return (tap_translator.TapTranslator if options.tap else SglangTranslator)(options, ledger)

    def recorded_options(self, header: RecordingHeader) -> Options:
        server = header.config | {"version": header.version or None}
        return msgspec.convert(server_info.options_of(server, header.config), Options)

    def discover_recorded(self, header: RecordingHeader, options: Options) -> Options:
        # Whoever wrote down the settings knew the model, so a pool or a backend that they leave out is not there.
        settings = header.config | (header.options or {})
        storage = options.storage if "storage" in settings else bool(options.storage)
        return msgspec.structs.replace(
            options,
            storage=storage if settings else None,
            version=options.version or header.version or None,
            layout_unknown=options.layout_unknown if "layout_unknown" in settings else not settings,
        )

    def demos(self) -> Sequence[Path]:
        # The recording with the tap, which is the advised set-up, comes before the one without it.
        return sorted(Path(__file__).with_name("demo").glob("*.jsonl.gz"), reverse=True)

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> list[int]:
        if prompt.media:
            raise KvbusError("SGLang hashes its own pad values in place of media; give those as the tokens")
        dynamo = options.format == "dynamo" and not options.older_than(22)
        hashes_adapter = prompt.adapter and (dynamo or not options.older_than(23))
        if hashes_adapter and not options.adapter_id:
            raise KvbusError("SGLang hashes an adapter's internal id, not its name; give it as `adapter_id`")
        salt = None if options.older_than(18) else prompt.salt or None
        key = (options.extra_key or "") + ((hashes_adapter and options.adapter_id) or "")
        space = native_hash.namespace(key or None, salt if dynamo else None)
        seed = native_hash.seed(salt)
        digests = native_hash.digests(prompt.tokens, block_size, seed, paired=bool(options.eagle))
        return native_hash.on_the_wire(digests, space if dynamo or hashes_adapter else None)


@hookimpl
def kvbus_engine() -> Sglang:
    return Sglang()
