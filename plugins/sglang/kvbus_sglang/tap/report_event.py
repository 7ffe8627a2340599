"""The event that carries the tap's report. It is a removal of no blocks, which other consumers ignore.

As it is part of a batch, it has the batch's sequence number and is replayed with it.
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
