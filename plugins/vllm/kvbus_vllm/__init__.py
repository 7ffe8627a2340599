"""The kvbus plugin for vLLM. See docs/vllm.md."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvbus.plugin import Batch, Deployment, Engine, Http, Ledger, Prompt, RecordingHeader, hookimpl
from kvbus_vllm import discovery, events, native_hash
from kvbus_vllm.dialect import VllmDialect
from kvbus_vllm.options import Options
from kvbus_vllm.translator import VllmTranslator


class Vllm(Engine[Options]):
    name = "vllm"
    options = Options
    dialect = VllmDialect()

    async def discover(self, http: Http, options: Options) -> Deployment[Options]:
        return await discovery.discover(http, options)

    def decode(self, payload: bytes) -> tuple[Batch]:
        return (events.decode(payload),)

    def translator(self, options: Options, ledger: Ledger) -> VllmTranslator:
        return VllmTranslator(options, ledger)

    def recorded_options(self, header: RecordingHeader) -> Options:
        config = header.config
        known = {
            "version": header.version or None,
            "eagle": bool(config.get("speculative_config")),
            "adapters": config.get("lora_modules") or {},
            "chunk_size": config.get("attention_chunk_size"),
        }
        return msgspec.convert(known, Options)

    def demos(self) -> Sequence[Path]:
        return sorted(Path(__file__).with_name("demo").glob("*.jsonl.gz"))

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> list[int]:
        return [
            native_hash.on_the_wire(digest) for digest in native_hash.digests(prompt, block_size, options)
        ]


@hookimpl
def kvbus_engine() -> Vllm:
    return Vllm()
