"""Recovers a prompt's adapter and salt in old releases, whose `extra_key` is the salt and the adapter's id."""

import re
from typing import Any

from kvbus_sglang.tap.base import after_method, log

_ID = re.compile(r"[0-9a-f]{32}")

# For each LoRA manager, its adapters by id. It is the engine's own table, so it follows loads and unloads.
_tables: list[dict[str, Any]] = []


def track_adapters() -> None:
    try:
        from sglang.srt.lora.lora_manager import LoRAManager

        after_method(LoRAManager, "init_lora_adapters", lambda manager, *_: _tables.append(manager.lora_refs))
    except Exception as error:
        _tables.append({})
        log.warning("kvbus cache tap cannot name adapters, so their blocks will not match (%r)", error)


def scope_of(extra_key: str) -> tuple[str | None, str | None] | None:
    """Return the adapter and the salt, or None if the key may end in the id of an unknown adapter."""
    salt, tail = extra_key[:-32], extra_key[-32:]
    for table in _tables:
        if tail in table:
            return table[tail].lora_name, salt or None
    return None if not extra_key or (_tables and _ID.fullmatch(tail)) else (None, extra_key)
