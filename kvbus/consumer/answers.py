"""The results of an index's queries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvbus.base.terms import Accuracy, EngineLoad, Role, State


@dataclass(frozen=True, eq=False)
class BatchMatch:
    """The result of `Index.match_batch`.

    Attributes:
        workers: The name of every worker that the index has heard of, sorted.
        tokens: An int32 matrix of reusable tokens, with a row for each prompt and a column for each worker.
            It is a NumPy array, or a CuPy array if the prompts were on the GPU.
    """

    workers: tuple[str, ...]
    tokens: Any


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """What an index knows about one worker, which is one data-parallel rank of one engine.

    Attributes:
        state: Only a "live" worker matches. The bridge reports "connecting", "syncing", "live" or "down". The
            index itself reports "syncing" while it fetches a snapshot, "shed" when it has no memory for the
            worker's entries, and "wrong_secret" when the bridge hashes with another secret.
        accuracy: How a match relates to the engine's real hit: "exact", "at_least" (never too high),
            "at_most" (never too low) or "estimate".
        reasons: Why the accuracy is not "exact".
        engine: The name of the engine's plugin, such as "vllm".
        model: The model name that the worker's prompts are hashed with.
        aliases: The names under which the engine serves that model. A query may use any of them.
        adapters: The LoRA adapters that the engine lists.
        instance: The name of the running engine that this worker is a rank of.
        instance_id: A number for that instance, if its bridge was given one.
        rank: The worker's data-parallel rank.
        url: Where to send requests, if the bridge knows.
        headers: The HTTP headers that direct a request to this rank.
        role: "aggregated", or "prefill" or "decode" in a disaggregated fleet.
        block_size: The tokens between the points at which the worker can resume, or 0 if that is not yet
            known.
        lookahead: The tokens after a block that must also match for the block to be reused, as with EAGLE.
        reserve: The tokens at the end of a prompt that the engine always computes.
        counters: The bridge's counters for this worker, as of its last heartbeat.
        drained: Whether an operator has asked, with `kvbus drain`, that it be sent no new requests.
        asleep: Whether its engine is asleep. It then takes requests and does not run them.
        load: The load that its engine last reported, if the engine does and the report is recent.
        load_at: When that was true, by `time.monotonic`.
        hand_off: For a prefill worker, what its engine's plugin needs to hand its prefills off.
    """

    state: State
    accuracy: Accuracy
    reasons: tuple[str, ...]
    engine: str
    model: str
    aliases: tuple[str, ...]
    adapters: tuple[str, ...]
    instance: str
    instance_id: int | None
    rank: int
    url: str | None
    headers: Mapping[str, str]
    role: Role
    block_size: int
    lookahead: int
    reserve: int
    counters: Mapping[str, int]
    drained: bool = False
    asleep: bool = False
    load: EngineLoad | None = None
    load_at: float = 0.0
    hand_off: Mapping[str, str | int | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Explanation:
    """How far a prompt matches on one worker, and why the match stops there.

    Attributes:
        tokens: The tokens that the worker would reuse, as `match` gives them.
        accuracy: How that figure relates to the engine's real hit.
        reason: Why the match is no longer, in words for a person to read.
    """

    tokens: int
    accuracy: Accuracy
    reason: str
