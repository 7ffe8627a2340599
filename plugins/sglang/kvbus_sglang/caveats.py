"""What a worker's events hide, going by its release, its settings and what has been seen of it."""

import msgspec

from kvbus.plugin import Errs
from kvbus_sglang.options import UNCHAINED, Options

_HIDES_SCOPES = "before 0.5.18, SGLang does not send salts or adapters, so their blocks count as plain text"
_HIDES_ADAPTERS = (
    "this release does not send adapters, so their blocks count as the base model's; "
    "set `lora = false` if there are none"
)
_HIDES_KEYS = 'some requests have an `extra_key`, which the events hide; set "format":"dynamo" in the engine'
_HIDES_WINDOWS = "SGLang does not say when it frees sliding-window KV; install kvbus-sglang on the worker"
_HIDES_STATES = "SGLang does not say which blocks have a checkpoint of the model's recurrent state"
_SILENT = "before 0.5.12, SGLang sends no events for a model with a sliding window or recurrent state"
_HIDES_SPLITS = "0.5.6 reports a split of a tree node as a removal"
_HIDES_HOST = "before 0.5.11, SGLang does not report what HiCache holds"
_MEDIA = "a query cannot name SGLang's media blocks, so matches stop before them"


class Seen(msgspec.Struct, frozen=True):
    """What a worker's stream has shown."""

    page: int = 0
    paired: bool = False
    arrays: bool = False
    offloads: bool = False
    media: bool = False
    twins: bool = False  # one first block was stored twice, so under two scopes, or the tap saw a hidden one
    unchained: bool = False
    window: int = 0  # while the tap works
    tap_writes: bool = False  # the release sends nothing, so every event is the tap's
    tap_off: str | None = None


def caveats(options: Options, seen: Seen) -> dict[str, Errs]:
    older = options.older_than
    hides_scopes = older(18) or (older(18) is None and seen.arrays)
    hides_adapters = older(22 if options.format == "dynamo" else 23) and options.lora is not False
    untapped = options.sliding_window and not seen.window and not seen.tap_off
    # `sliding_window` and `recurrent` may be guesses, which a store proves wrong.
    silent = older(12) and (untapped or options.recurrent or seen.tap_off) and not seen.page
    off: Errs = "low" if seen.tap_writes or silent else "high"
    table: tuple[tuple[object, Errs, str], ...] = (
        (hides_scopes and not seen.tap_writes and not silent, "high", _HIDES_SCOPES),
        (hides_adapters and not hides_scopes, "high", _HIDES_ADAPTERS),
        (seen.twins and not hides_scopes and not hides_adapters, "high", _HIDES_KEYS),
        (untapped and not silent, "high", _HIDES_WINDOWS),
        (options.recurrent and not silent, "high", _HIDES_STATES),
        (seen.tap_off, off, f"the window tap is off: {seen.tap_off}"),
        (silent, "low", _SILENT),
        (older(7), "low", _HIDES_SPLITS),
        (older(11) and options.hicache, "low", _HIDES_HOST),
        (seen.media, "low", _MEDIA),
        (seen.unchained, "low", f"SGLang 0.5.5 or earlier cannot be indexed: {UNCHAINED}"),
    )
    return {reason: errs for applies, errs, reason in table if applies}
