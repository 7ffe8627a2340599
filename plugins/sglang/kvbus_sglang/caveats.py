"""The reasons why a worker's answers may be wrong, from its release, its settings and its events so far."""

import msgspec

from kvbus.plugin import CheckedReleases, Errs
from kvbus_sglang.adapter_loads import AdapterLoads
from kvbus_sglang.options import UNCHAINED, Options
from kvbus_sglang.tap_reports import TapState

RELEASES = CheckedReleases("SGLang", "1.0.1")

_HIDES_SCOPES = "before 0.5.18, SGLang does not send salts or adapters, so their blocks count as plain text"
_MISSES_SCOPES = "before 0.5.18, a prompt with a salt or an adapter never matches, though it may be cached"
_HIDES_ADAPTERS = (
    "this release does not send adapters, so their blocks count as the base model's; "
    "set `lora = false` if there are none"
)
_MISSES_ADAPTERS = "this release does not send adapters, so a prompt with one never matches"
_HIDES_KEYS = 'some requests have an `extra_key`, which the events hide; set "format":"dynamo" in the engine'
_SHARES_HOST_COPIES = "the host copies of prompts that differ only in their `extra_key` cannot be told apart"
_HIDES_WINDOWS = "SGLang does not say when it frees sliding-window KV; install kvbus-sglang on the worker"
_HIDES_STATES = (
    "SGLang does not say which blocks have a checkpoint of the model's recurrent state; "
    "install kvbus-sglang on the worker"
)
_UNKNOWN_LAYOUT = (
    "nothing has said whether the model has a sliding window or recurrent state; "
    "set `sliding_window` and `recurrent` in [worker.options]"
)
_OTHER_RULE = "with this --radix-cache-backend or --dllm-algorithm, the engine has a hit rule of its own"
_OTHER_RULE_HIGH = f"{_OTHER_RULE}, which may use fewer blocks"
_OTHER_RULE_LOW = f"{_OTHER_RULE}, which may use more blocks"
_HIDES_EP_SIZE = "SGLang does not say when elastic expert parallelism changes size and strands its blocks"
_SILENT = "before 0.5.12, SGLang sends no events for a model with a sliding window or recurrent state"
_HIDES_SPLITS = "0.5.6 reports a split of a tree node as a removal"
_HIDES_HOST = "before 0.5.11, SGLang does not report what HiCache holds"
HIDES_STORAGE = "the engine also loads prefixes from a storage backend or an external cache, with no events"
_MAY_HAVE_STORAGE = (
    "HiCache may have a storage backend, which sends no events; set `storage = false` if it has none"
)
_HIDES_RELOADS = (
    "this release does not say when an adapter is loaded again, which strands its blocks; upgrade to 1.0.1"
)
MEDIA = "a query cannot name SGLang's media blocks, so matches stop before them"
_MAYBE_RELOADED = (
    "an adapter's latest prompt was not of the load that the server last reported, so the adapter may have "
    "been loaded again, or the request had an `extra_key`"
)
_RELOAD_DROPPED = (
    "an adapter seems to have been loaded again, so its earlier blocks were dropped, and some may be in use"
)
_RELOAD_UNSURE = "an adapter's loads, and its requests' `extra_key`s, cannot be told apart by events alone"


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
        state: Whether the tap is reporting checkpoints of recurrent state.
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
    state: bool = False

    @property
    def tap(self) -> TapState:
        return TapState(self.window, self.state, self.tap_off)


def hides_scopes(options: Options, observed: Observations) -> bool:
    """Whether the release gives salted and adapter blocks the fields and the hashes of plain text."""
    older = options.older_than(18)
    return observed.arrays if older is None else older


def hides_adapters(options: Options) -> bool:
    """Whether the worker may have adapters whose blocks look like the base model's."""
    return bool(options.older_than(22 if options.format == "dynamo" else 23)) and options.lora is not False


def is_layout_unknown(options: Options) -> bool:
    """Whether nothing has ruled out a window and recurrent state. Without a URL, only the options can."""
    if options.layout_unknown is not None:
        return options.layout_unknown
    answers = options.sliding_window, options.recurrent
    return None in answers and True not in answers


def is_hybrid(options: Options, observed: Observations) -> bool:
    """Whether the cache has, or may have, window KV or recurrent state."""
    return bool(
        options.sliding_window or options.recurrent or is_layout_unknown(options) or any(observed.tap)
    )


def caveats(options: Options, observed: Observations, loads: AdapterLoads) -> dict[str, Errs]:
    """Return each reason that applies to this worker, with the direction in which it makes answers err."""
    older = options.older_than
    # A tap that is on covers the whole cache. One that is off gives its own reason.
    untapped, hybrid = not any(observed.tap), is_hybrid(options, observed)
    # The layout may be a guess. Any store proves that the worker does send events.
    silent = older(12) and hybrid and not observed.window and not observed.page
    scopes_hidden = hides_scopes(options, observed)
    adapters_hidden = hides_adapters(options) and not scopes_hidden
    keys_hidden = observed.hidden_scope and not scopes_hidden and not adapters_hidden
    scopes_hidden = scopes_hidden and not observed.tap_writes_events and not silent
    off: Errs = "low" if observed.tap_writes_events or silent else "high"
    table: tuple[tuple[object, Errs, str], ...] = (
        (scopes_hidden, "high", _HIDES_SCOPES),
        (scopes_hidden, "low", _MISSES_SCOPES),
        (adapters_hidden, "high", _HIDES_ADAPTERS),
        (adapters_hidden, "low", _MISSES_ADAPTERS),
        (keys_hidden, "high", _HIDES_KEYS),
        (keys_hidden and hybrid and observed.offloads, "low", _SHARES_HOST_COPIES),
        (options.sliding_window and untapped and not silent, "high", _HIDES_WINDOWS),
        (options.recurrent and untapped and not silent, "high", _HIDES_STATES),
        (is_layout_unknown(options) and untapped and not silent, "high", _UNKNOWN_LAYOUT),
        (options.unknown_hit_rule, "high", _OTHER_RULE_HIGH),
        (options.unknown_hit_rule, "low", _OTHER_RULE_LOW),
        (options.elastic_ep and options.format != "dynamo", "high", _HIDES_EP_SIZE),
        (observed.tap_off, off, f"the cache tap is off: {observed.tap_off}"),
        (silent, "low", _SILENT),
        (older(7), "low", _HIDES_SPLITS),
        (older(11) and options.hicache, "low", _HIDES_HOST),
        (options.storage or options.flexkv, "low", HIDES_STORAGE),
        (options.storage is None and (options.hicache or observed.offloads), "low", _MAY_HAVE_STORAGE),
        (options.hides_adapter_loads, "high", _HIDES_RELOADS),
        (observed.media, "low", MEDIA),
        (observed.unchained, "low", f"SGLang 0.5.5 or earlier cannot be indexed: {UNCHAINED}"),
        (loads.doubted, "high", _MAYBE_RELOADED),
        (loads.guessed, "low", _RELOAD_DROPPED),
        (loads.guessed, "high", _RELOAD_UNSURE),
    )
    return {reason: errs for applies, errs, reason in table if applies}
