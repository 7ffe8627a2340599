"""How a report travels: in a removal of no blocks, which any other consumer reads and has no use for.

Being in the batch, it has the batch's sequence number and is replayed with it.
"""

from functools import cache
from typing import Any

# In the array form. Consumers give the first few places after `medium` the meanings that vLLM does.
_FIELDS_BEFORE = 7


@cache
def carrier_type() -> Any:
    import msgspec
    from sglang.srt.disaggregation.kv_events import BlockRemoved

    spare = _FIELDS_BEFORE - len(BlockRemoved.__struct_fields__)
    names = [f"spare{n}" for n in range(spare if BlockRemoved.__struct_config__.array_like else 0)]
    fields = [(name, object, None) for name in (*names, "kvbus")]
    return msgspec.defstruct("BlockRemoved", fields, bases=(BlockRemoved,), tag="BlockRemoved")
