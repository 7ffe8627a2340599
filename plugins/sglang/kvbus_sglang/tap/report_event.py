"""The event that carries the tap's report. It is a removal of no blocks, which other consumers ignore.

As it is part of a batch, it has the batch's sequence number and is replayed with it. The report is in one extra
field, which is `kvbus` in a map, or the ninth item of an array. It has these keys:

    window, page: In tokens. `window` is 0 if the model has none.
    live, dead: The hashes of pages that gained and lost window KV. They are counted, `live` first.
    pools: With recurrent state or HiCache, this list replaces those two. Each item has a `kind` (`window` or `state`),
        its own `live` and `dead`, and with HiCache `host_live` and `host_dead`.
    scopes: Before 0.5.12, the first hash, adapter and salt of each scoped prompt.
    keyed: Since the last flush, a prompt was stored under an `extra_key` that its events hide.
    off: Why the tap has stopped. It means nothing beside `pools`.
"""

from functools import cache
from typing import Any

# In an array event, consumers read the first few items after `medium` as vLLM's fields, so those stay empty.
_FIELDS_BEFORE = 7


@cache
def report_event_type() -> Any:
    import msgspec
    from sglang.srt.disaggregation.kv_events import BlockRemoved

    spare = _FIELDS_BEFORE - len(BlockRemoved.__struct_fields__)
    names = [f"spare{n}" for n in range(spare if BlockRemoved.__struct_config__.array_like else 0)]
    fields = [(name, object, None) for name in (*names, "kvbus")]
    return msgspec.defstruct("BlockRemoved", fields, bases=(BlockRemoved,), tag="BlockRemoved")
