"""The kvbus plugin for vLLM. See docs/engines/vllm.md."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvbus.plugin import Batch, Engine, Ledger, Prompt, RecordingHeader, Translator, hookimpl
from kvbus_vllm import discovery, events, load, measuring, native_hash, server_facts, tap_translator
from kvbus_vllm.dialect import VllmDialect
from kvbus_vllm.imitation import VllmImitation
from kvbus_vllm.options import Options
from kvbus_vllm.translator import VllmTranslator


class Vllm(Engine[Options]):
    name = "vllm"
    options = Options
    dialect = VllmDialect()
    imitation = VllmImitation()
    checkpoint_ignores = frozenset(
        {"minimum_hit", "salts", "adapter_paths", "speculative", "kv_lease_duration"}
        | {"drafter_window", "batch_invariant", "silent_tiers", "offload_loads", "tap"}
    )

    recognizes = staticmethod(discovery.recognizes)
    discover = staticmethod(discovery.discover)
    load = staticmethod(load.read)
    measure = staticmethod(measuring.measure)

    def decode(self, payload: bytes) -> tuple[Batch]:
        decode = tap_translator.decode if tap_translator.is_from_tap(payload) else events.decode
        return (decode(payload),)

    def decode_run(self, payloads: Sequence[bytes]) -> Sequence[Batch]:
        return events.decode_run(payloads) or super().decode_run(payloads)

    def translator(self, options: Options, ledger: Ledger) -> Translator[Options]:
        kind = tap_translator.TapTranslator if options.tap else VllmTranslator
        return kind(options, ledger)

    def recorded_options(self, header: RecordingHeader) -> Options:
        config = header.config
        groups = [group for group in config.get("kv_cache_groups") or () if isinstance(group, dict)]
        reach = {group.get("kind"): group.get("reach") for group in groups}
        known = {
            "version": header.version or None,
            "eagle": bool(config.get("speculative_config") or config.get("num_hash_lookahead_tokens")),
            "adapters": config.get("lora_modules") or {},
            "chunk_size": config.get("attention_chunk_size") or reach.get("chunked"),
            "minimum_hit": reach.get("replayed"),
            "count_copies": config.get("kv_cache_report_mode") != "full",
            "hash_algo": config.get("prefix_caching_hash_algo") or "sha256",
        }
        return msgspec.convert(known, Options)

    def discover_recorded(self, header: RecordingHeader, options: Options) -> Options:
        options = msgspec.structs.replace(options, version=options.version or header.version or None)
        return server_facts.with_config(options, header.config)

    def demos(self) -> Sequence[Path]:
        return sorted(Path(__file__).with_name("demo").glob("*.jsonl.gz"))

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> list[int]:
        return [
            native_hash.on_the_wire(digest) for digest in native_hash.digests(prompt, block_size, options)
        ]


@hookimpl
def kvbus_engine() -> Vllm:
    return Vllm()
