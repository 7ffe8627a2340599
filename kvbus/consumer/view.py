"""Answers queries from a follower's index. It does no I/O, and any thread may call it."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from kvbus.base.hashing import Media, TokenIds
from kvbus.base.terms import LIVE, TierMatch
from kvbus.consumer.answers import BatchMatch, Explanation, WorkerStatus
from kvbus.consumer.block_index import Make
from kvbus.consumer.follower import Follower

_SLOWEST_TIER = len(TierMatch._fields) - 1
_FIELDS_FROM_DESCRIPTION = [
    field.name for field in fields(WorkerStatus) if field.name not in ("state", "counters", "load", "load_at")
]
_WHY_HIDDEN = {
    "connecting": "the bridge has not reached the engine's events",
    "syncing": "its entries are being brought up to date",
    "down": "the bridge has lost touch with the engine",
    "shed": "the index is at its max_memory, and has dropped this worker's entries",
    "wrong_secret": "its bridge hashes with another secret",
}


class View:
    """The query methods of `kvbus.Index`, over a follower that something else keeps up to date."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower  # the router reads workers here, as `workers` is too slow for each request
        self._canonical = follower.canonical

    def match(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> dict[str, int]:
        """Return how many of the prompt's tokens each worker would reuse, from any tier of its cache.

        The result maps worker names to tokens. Workers that would reuse none, or are not live, are left out.

        Args:
            tokens: The prompt's token ids, as a list or a one-dimensional integer buffer.
            model: The model's name, or one of its aliases. An unknown one matches nothing, and logs a
                warning.
            adapter: The name of the request's LoRA adapter, if it has one.
            salt: The request's cache salt, if it has one.
            media: The prompt's images and other media items.

        Raises:
            TypeError: The tokens are not a flat sequence of integers, or a name is not a string.
            ValueError: A token or a media offset is outside 0 to 2^32 - 1, two items share an offset,
                or a name is over 4,096 characters or the salt over 65,536.
            RuntimeError: The index was created before this process forked.
        """
        marks = self._canonical.marks(media) if media else ()
        answer: dict[str, int] = {}
        for resolved in self._resolve_model(model):
            state = self._canonical.first_state(resolved, adapter, salt)
            found = self.follower.index.match(tokens, state, marks, _SLOWEST_TIER)
            answer = answer | found if answer else found
        return answer

    def match_batch(
        self,
        prompts: Iterable[TokenIds] | TokenIds,
        model: str | Sequence[str],
        adapter: str | Sequence[str | None] | None = None,
        salt: str | Sequence[str | None] | None = None,
        media: Sequence[Iterable[Media]] | None = None,
        *,
        offsets: TokenIds | None = None,
        threads: int | None = None,
    ) -> BatchMatch:
        """Match many prompts in one call, on several threads or on the GPU. See docs/guides/library.md.

        Args:
            prompts: A list of prompts or, with `offsets`, one flat array of all their tokens.
            model: One name for all the prompts, or a list with one for each.
            adapter: One adapter for all the prompts, or a list with one for each.
            salt: One cache salt for all the prompts, or a list with one for each.
            media: A list of items for each prompt, with offsets that count from that prompt's start.
            offsets: Integers in host memory, such that prompt i is `prompts[offsets[i]:offsets[i + 1]]`.
            threads: The most CPU threads to use. The default is one for each available core.

        Raises:
            TypeError: As for `match`, or the prompts are in a form or on a device that the index cannot read.
            ValueError: As for `match`, or `offsets`, `threads` or the length of a list is wrong.
            KvbusError: An index on a GPU has no memory left to hash a prompt.
            RuntimeError: The index was created before this process forked.
        """
        from kvbus.consumer import batch  # imported here so that only batch queries load NumPy

        self._check_not_forked()
        tokens, bounds = batch.read_prompts(prompts, offsets)
        count = len(tokens) if bounds is None else len(bounds) - 1
        states = batch.first_states(self._canonical, self._resolve_model, count, model, adapter, salt)
        asked = batch.PromptBatch(tokens, bounds, states, batch.media_marks(self._canonical, count, media))
        workers = tuple(sorted(self.follower.replicas))
        return BatchMatch(workers, batch.match(self.follower.index, asked, workers, threads))

    def match_by_tier(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
        *,
        reserve: bool = True,
    ) -> dict[str, TierMatch]:
        """As `match`, but return each worker's tokens for each tier: GPU, CPU, disk and remote.

        The arguments and errors are those of `match`, with one more argument.

        Args:
            reserve: Whether to leave out the tokens at the prompt's end that the engine always computes. Pass
                False to learn what is cached, rather than what this request would reuse.
        """
        return self._survey(tokens, model, adapter, salt, media, reserve, TierMatch)

    def match_hashes(
        self, hashes: Iterable[int], block_size: int, length: int | None = None, *, reserve: bool = True
    ) -> dict[str, TierMatch]:
        """As `match_by_tier`, for a prompt that is known only by its `kvbus.block_hashes`.

        A worker can match only at lengths where the end of one of its blocks, plus its lookahead, has a hash.

        Args:
            hashes: One hash for each whole block of the prompt, made with this index's secret.
            block_size: The block size that the hashes were made with.
            length: The prompt's length in tokens. The default is the length that the hashes cover.
            reserve: As for `match_by_tier`.

        Raises:
            ValueError: A number is out of range, or there is not one hash for each whole block of `length`.
            RuntimeError: The index was created before this process forked.
        """
        self._check_not_forked()
        try:
            packed = array("Q", hashes)
        except OverflowError:
            raise ValueError("a hash is outside 0 to 2^64 - 1; pass canonical hashes") from None
        length = len(packed) * block_size if length is None else length
        if not (0 < block_size < 2**32 and 0 <= length < 2**32):
            raise ValueError("the block size must be at least 1, and the prompt's length below 2^32")
        if self.follower.stalled:
            return {}
        return self.follower.index.survey_hashes(packed, block_size, length, reserve, TierMatch)

    def workers(self) -> dict[str, WorkerStatus]:
        """Return the status of every known worker by name, whether or not it can match.

        Raises:
            RuntimeError: The index was created before this process forked.
        """
        self._check_not_forked()
        return {
            replica.name: WorkerStatus(
                state=self.follower.state_of(replica),
                counters=dict(replica.counters),
                load=load,
                load_at=load_at,
                **{name: getattr(description, name) for name in _FIELDS_FROM_DESCRIPTION},
            )
            for replica in list(self.follower.replicas.values())
            if (description := replica.description)
            for load, load_at in [replica.load or (None, 0.0)]
        }

    def explain(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> dict[str, Explanation]:
        """Return, for every known worker, how far the prompt matches and why the match stops there.

        The arguments and errors are those of `match`.
        """
        found = self._survey(tokens, model, adapter, salt, media)
        explanations = {}
        for name, status in self.workers().items():
            *_, matched, reach = found.get(name, (0, 0))
            if model == status.model or model in status.aliases:
                reason = _why_no_further(status, len(tokens), matched, reach)
            else:
                reason = f"it serves {status.model!r}, not {model!r}"
            explanations[name] = Explanation(matched, status.accuracy, reason)
        return explanations

    def _survey(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None,
        salt: str | None,
        media: Iterable[Media],
        reserve: bool = True,
        make: Make | None = None,
    ) -> dict[str, Any]:
        marks = self._canonical.marks(media) if media else ()
        answer: dict[str, Any] = {}
        for resolved in self._resolve_model(model):
            state = self._canonical.first_state(resolved, adapter, salt)
            found = self.follower.index.survey(tokens, state, marks, reserve, make)
            answer = answer | found if answer else found
        return answer

    def _check_not_forked(self) -> None:
        if self.follower.forked:
            raise RuntimeError("a kvbus index does not survive a fork; call kvbus.connect() in the child")

    def _resolve_model(self, model: str) -> tuple[str, ...]:
        """Return the models that this name or alias means, as workers name them in their hashes."""
        self._check_not_forked()
        if models := self.follower.models_by_name.get(model):
            return models
        self.follower.warn_once(
            "model", f"no worker serves the model {model!r:.200}", self._unknown_model_hint
        )
        return (model,)  # the query still runs, so that bad tokens raise the same errors

    def _unknown_model_hint(self) -> str:
        known = sorted(self.follower.models_by_name)
        return f"the models are: {', '.join(known[:20])}" if known else "no worker is known"


def _why_no_further(status: WorkerStatus, length: int, matched: int, reach: int) -> str:
    size = status.block_size
    if status.state != LIVE:
        return f"it is {status.state}: {_WHY_HIDDEN.get(status.state, 'it does not match in this state')}"
    if not size:
        return "it has reported no blocks yet"
    if matched < reach:
        return f"it knows the first {reach} tokens, but lacks the window or state to resume after {matched}"
    if matched + size + status.reserve > length:
        return (
            f"the other {length - matched} tokens are too few for a block of {size} "
            f"and the {status.reserve} that the engine always computes"
        )
    if not matched:
        return f"it does not hold the first {size} tokens under this adapter, salt and media"
    return f"it does not hold the block of tokens {matched} to {matched + size - 1}"
