"""The reasons why a worker's answers may be wrong, from its release, its settings and its events so far."""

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


class Observations(msgspec.Struct, frozen=True):
    """What a worker's events have shown so far. Checkpoints store it, so the encoded names cannot change.

    Attributes:
        page: The tokens in a page, or 0 before the first store.
        paired: Whether each position is a pair of tokens, as with EAGLE.
        arrays: Whether events are arrays, which means a release before 0.5.20.
        offloads: Whether a page has been stored outside the GPU.
        media: Whether a prompt has had an image or other media.
        hidden_scope: Whether a prompt was stored under an `extra_key` that its events leave out.
        unchained: Whether a page had the hash of a release up to 0.5.5.
        window: The sliding window in tokens, while the tap reports one.
        tap_writes_events: Whether the release sends no events, so that the tap writes them all.
        tap_off: Why the tap has stopped, if it has.
    """

    page: int = 0
    paired: bool = False
    arrays: bool = False
    offloads: bool = False
    media: bool = False
    hidden_scope: bool = msgspec.field(default=False, name="twins")
    unchained: bool = False
    window: int = 0
    tap_writes_events: bool = msgspec.field(default=False, name="tap_writes")
    tap_off: str | None = None


def caveats(options: Options, observed: Observations) -> dict[str, Errs]:
    """Return each reason that applies to this worker, with the direction in which it makes answers err."""
    older = options.older_than
    hides_scopes = older(18) or (older(18) is None and observed.arrays)
    hides_adapters = older(22 if options.format == "dynamo" else 23) and options.lora is not False
    untapped = options.sliding_window and not observed.window and not observed.tap_off
    # `sliding_window` and `recurrent` may be guesses. Any store proves that the worker does send events.
    silent = older(12) and (untapped or options.recurrent or observed.tap_off) and not observed.page
    off: Errs = "low" if observed.tap_writes_events or silent else "high"
    table: tuple[tuple[object, Errs, str], ...] = (
        (hides_scopes and not observed.tap_writes_events and not silent, "high", _HIDES_SCOPES),
        (hides_adapters and not hides_scopes, "high", _HIDES_ADAPTERS),
        (observed.hidden_scope and not hides_scopes and not hides_adapters, "high", _HIDES_KEYS),
        (untapped and not silent, "high", _HIDES_WINDOWS),
        (options.recurrent and not silent, "high", _HIDES_STATES),
        (observed.tap_off, off, f"the cache tap is off: {observed.tap_off}"),
        (silent, "low", _SILENT),
        (older(7), "low", _HIDES_SPLITS),
        (older(11) and options.hicache, "low", _HIDES_HOST),
        (observed.media, "low", _MEDIA),
        (observed.unchained, "low", f"SGLang 0.5.5 or earlier cannot be indexed: {UNCHAINED}"),
    )
    return {reason: errs for applies, errs, reason in table if applies}
