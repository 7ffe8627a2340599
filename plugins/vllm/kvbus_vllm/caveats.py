"""What a vLLM release, or a setting of it, hides from the events."""

from collections.abc import Iterator

from kvbus.plugin import Errs
from kvbus_vllm.events import ArrayRelease
from kvbus_vllm.options import Options

HIDES_OFFSETS = "this release does not say where media items start, so matches stop before them"
_HIDES_SCOPES = "before 0.17, vLLM does not send salts or media, so their blocks count as plain text"
_MISSES_SCOPES = "before 0.17, vLLM does not send salts or media, so prompts that have them never match"
_HIDES_EAGLE = (
    "before 0.33, vLLM does not say if EAGLE gives up the last block; set `eagle = false` if it is off"
)
_EAGLE = "with EAGLE before 0.33, the engine gives up the last block that matches"
_EAGLE_CONNECTOR = (
    "with EAGLE and a KV connector, vLLM 0.33 and 0.34 give up the last block that matches; upgrade to 0.35, or "
    "set `eagle = false` if the engine drafts tokens in another way"
)
ASKS_ABOUT_EAGLE = (_HIDES_EAGLE, _EAGLE_CONNECTOR)  # setting `eagle` answers these
_NO_COUNTS = "copies are not counted, so a block counts as gone when its first copy goes"
_FULL_REPORTS = (
    "full KV reports list blocks that a window or Mamba group does not hold; "
    "stop clients from asking for `kv_cache_report_mode`"
)


def release_caveats(
    options: Options,
    array: ArrayRelease | None,
    *,
    has_lookahead: bool,
    counts_copies: bool,
    is_hybrid: bool,
    offloads: bool,
) -> Iterator[tuple[bool | None, Errs, str]]:
    """Each caveat, with whether it applies. Without a version, the shape of the events stands in for one."""
    hides_scopes, before_lookahead = options.older_than(17), options.older_than(33)
    if array and before_lookahead is None:
        hides_scopes, before_lookahead = not array.has_extra_keys, True
    yield hides_scopes, "high", _HIDES_SCOPES
    yield hides_scopes, "low", _MISSES_SCOPES
    yield options.older_than(19) and not hides_scopes, "low", HIDES_OFFSETS

    # Where hashes cover the tokens after each block, EAGLE need not give a block up.
    drafts = (
        offloads if options.speculative is None else options.speculative
    )  # it matters only with a connector
    may_draft = drafts if options.eagle is None else options.eagle
    depends_on_connector = before_lookahead is False and options.older_than(35)
    yield before_lookahead and options.eagle is None, "high", _HIDES_EAGLE
    yield before_lookahead is not False and options.eagle and not has_lookahead, "high", _EAGLE
    yield depends_on_connector and may_draft and not has_lookahead, "high", _EAGLE_CONNECTOR

    yield not counts_copies, "low", _NO_COUNTS
    yield not counts_copies and is_hybrid, "high", _FULL_REPORTS
