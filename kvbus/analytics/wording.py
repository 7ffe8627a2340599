"""The words in which the page and `kvbus report` explain their figures."""

from typing import Final

from msgspec import Struct

from kvbus.analytics.audit.findings import SetAside, Waste
from kvbus.analytics.report import Cause, Part
from kvbus.selection.terms import WaitReason


class Explanation(Struct, frozen=True):
    """A cause of misses. It has no `remedy` if no setting could have avoided it."""

    title: str
    meaning: str
    remedy: str = ""


CAUSE_WORDS: Final[dict[Cause, Explanation]] = {
    "new_text": Explanation("New text", "The fleet had not seen this text before."),
    "changed_prompt": Explanation(
        "Prompt changed",
        "The client or the chat template rewrote an earlier part of the conversation.",
        "Keep the start of each prompt the same from turn to turn: move timestamps to the end, "
        "send tools in a fixed order, and only append to the history.",
    ),
    "other_scope": Explanation(
        "Another salt or adapter",
        "The same text came before with another cache salt or adapter.",
        "Check that clients mean to change the salt or the adapter within a conversation.",
    ),
    "evicted": Explanation(
        "Evicted",
        "It was cached, and then made room for other prompts.",
        "Add cache, with more workers or an offload tier, or run fewer conversations at once.",
    ),
    "lost": Explanation(
        "Lost with a worker",
        "Its worker went down, restarted, left or was cleared.",
        "Find out why workers restart. In a rollout, drain each worker before you stop it.",
    ),
    "elsewhere": Explanation(
        "On another worker",
        "Another worker had it, and the request did not go there.",
        "The workers that had these prompts were busy or could not take them. Add workers, "
        "or have the routing policy give the cache more weight.",
    ),
    "no_state": Explanation(
        "No window or state",
        "The worker had the blocks, but not the sliding window or Mamba state to resume there.",
        "Have the engine keep windows or Mamba states at more positions.",
    ),
    "evicted_waiting": Explanation(
        "Evicted while waiting",
        "It was cached when the request was routed, but not when the engine began on it.",
        "Let requests wait in the router's queue, and not in the engines' own.",
    ),
    "partial_block": Explanation(
        "Less than a block", "It follows text that was seen before, and engines reuse only whole blocks."
    ),
    "unknown": Explanation(
        "Unknown",
        "There is no evidence, as when a worker is not exact or a prompt could not be tokenized.",
        "Run kvbus doctor, which says what keeps each worker from being exact.",
    ),
}

WASTE_WORDS: Final[dict[Waste, Explanation]] = {
    "elsewhere": Explanation(
        "On another worker",
        "Another worker held them at the time.",
        "Route by the cache. kvbus router and kvbus picker can read this same bus.",
    ),
    "evicted": Explanation(
        "Evicted", "They had been evicted in the ten minutes before.", CAUSE_WORDS["evicted"].remedy
    ),
    "lost": CAUSE_WORDS["lost"],
}

SET_ASIDE_WORDS: Final[dict[SetAside, str]] = {
    "snapshots": "Already cached",
    "other_tiers": "From another tier",
    "handed_over": "Handed over by a prefill worker",
}

WAIT_WORDS: Final[dict[WaitReason, str]] = {
    "busy": "Every worker was busy",
    "own_worker": "The worker that had the prompt cached was busy",
    "cache_space": "They would have evicted conversations that were still active",
}

CURVE_LIMIT: Final = "Saturated engines get far less, so replay a trace before you shrink a cache."

PART_WORDS: Final[dict[Part, str]] = {
    "system": "System prompt",
    "tools": "Tools",
    "message": "Message",
    "template": "Chat template",
    "prompt": "Prompt",
}
