"""The kvbus plugin for TensorRT-LLM. See docs/engines/trtllm.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvbus.plugin import Engine, Prompt, RecordingHeader, hookimpl
from kvbus_trtllm import backoff, discovery, events, load, native_hash, releases
from kvbus_trtllm.dialect import TrtllmDialect
from kvbus_trtllm.options import Options, with_scopes_file
from kvbus_trtllm.translator import TrtllmTranslator


class Trtllm(Engine[Options]):
    """Supports both of the engine's KV cache managers, which it calls V1 and V2."""

    name = "trtllm"
    options = Options
    dialect = TrtllmDialect()
    checkpoint_ignores = frozenset(
        {"state_space_layers", "short_snapshots", "optional_groups", "reuse_match_backoff", "version"}
    )
    gap_cause = (
        "the engine's queue overflowed (raise `event_buffer_max_size`), or a second poller took them; "
        "over ZMQ, the socket dropped them"
    )

    recognizes = staticmethod(discovery.recognizes)
    discover = staticmethod(discovery.discover)
    load = staticmethod(load.read)
    measure = staticmethod(backoff.measure)
    reload = staticmethod(with_scopes_file)
    decode = staticmethod(events.decode)
    translator = TrtllmTranslator

    def recorded_options(self, header: RecordingHeader) -> Options:
        known = {
            "tokens_per_block": header.block_size or None,
            "adapters": header.config.get("adapters") or {},
            "salts": header.config.get("known_salts") or [],
            "reuse_match_backoff": header.config.get("reuse_match_backoff"),
        }
        return msgspec.convert(known, Options)

    def discover_recorded(self, header: RecordingHeader, options: Options) -> Options:
        config = header.config
        known: dict[str, Any] = {"version": releases.number_in(header.version)}
        if config:  # whoever wrote down the settings knew the model, so what they leave out is not there
            drafts = any(value for key, value in config.items() if key.startswith("spec"))
            known["reuse_match_backoff"] = config.get("reuse_match_backoff", None if drafts else 0)
            known["optional_groups"] = config.get("optional_groups", ())
        given = {key: value for key, value in msgspec.structs.asdict(options).items() if value is not None}
        return msgspec.convert(known | given, Options)

    def demos(self) -> Sequence[Path]:
        return sorted(Path(__file__).with_name("demo").glob("*.jsonl.gz"))

    def native_hashes(self, prompt: Prompt, block_size: int, options: Options) -> Sequence[int | str]:
        return native_hash.of_prompt(prompt, block_size, with_scopes_file(options))


@hookimpl
def kvbus_engine() -> Trtllm:
    return Trtllm()
