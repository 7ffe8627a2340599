"""Questions about the workers that a follower knows. Safe from any thread."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import fields

from kvbus.base.hashing import Media, TokenIds
from kvbus.base.terms import LIVE, TierMatch
from kvbus.consumer.answers import BatchMatch, Explanation, WorkerStatus
from kvbus.consumer.block_index import Survey
from kvbus.consumer.follower import Follower

_SLOWEST_TIER = len(TierMatch._fields) - 1
_DESCRIBED = [field.name for field in fields(WorkerStatus) if field.name not in ("state", "counters")]
_WHY_HIDDEN = {
    "connecting": "the bridge has not reached the engine's events",
    "syncing": "its entries are being brought up to date",
    "down": "the bridge has lost touch with the engine",
    "wrong_secret": "its bridge hashes with another secret",
}


class View:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._canonical = follower.canonical

    def match(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> dict[str, int]:
        """Worker name to the tokens that it would reuse, from any tier. Workers with none are left out."""
        marks = self._canonical.marks(media) if media else ()
        answer: dict[str, int] = {}
        for scope in self._scopes(model):
            state = self._canonical.first_state(scope, adapter, salt)
            found = self._follower.index.match(tokens, state, marks, _SLOWEST_TIER)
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
        """As `match`, for many prompts. With `offsets`, prompt i is `prompts[offsets[i]:offsets[i + 1]]`.

        `model`, `adapter` and `salt` are each one for all, or a list with one for each prompt.
        """
        from kvbus.consumer import batch  # only a process that asks in batches loads NumPy

        self._check_process()
        tokens, bounds = batch.read_prompts(prompts, offsets)
        count = len(tokens) if bounds is None else len(bounds) - 1
        states = batch.first_states(self._canonical, self._scopes, count, model, adapter, salt)
        asked = batch.Batch(tokens, bounds, states, batch.media_marks(self._canonical, count, media))
        workers = tuple(sorted(self._follower.replicas))
        return BatchMatch(workers, batch.match(self._follower.index, asked, workers, threads))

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
        """As `match`, with a figure for each tier. With no `reserve`, the prompt's last token may count."""
        return _by_tier(self._survey(tokens, model, adapter, salt, media, reserve))

    def match_hashes(
        self, hashes: Iterable[int], block_size: int, length: int | None = None, *, reserve: bool = True
    ) -> dict[str, TierMatch]:
        """As `match_by_tier`, for a prompt of `length` tokens that is known by its `kvbus.block_hashes`.

        A worker answers only where the end of one of its blocks, plus its lookahead, has a hash.
        """
        self._check_process()
        try:
            packed = array("Q", hashes)
        except OverflowError:
            raise ValueError("a hash is outside 0 to 2^64 - 1; pass canonical hashes") from None
        length = len(packed) * block_size if length is None else length
        if not (0 < block_size < 2**32 and 0 <= length < 2**32):
            raise ValueError("the block size must be at least 1, and the prompt's length below 2^32")
        if self._follower.stalled:
            return {}
        return _by_tier(self._follower.index.survey_hashes(packed, block_size, length, reserve))

    def workers(self) -> dict[str, WorkerStatus]:
        """Worker name to status, for every worker heard of, whether or not it can match."""
        self._check_process()
        return {
            replica.name: WorkerStatus(
                state=replica.state,
                counters=dict(replica.counters),
                **{name: getattr(description, name) for name in _DESCRIBED},
            )
            for replica in list(self._follower.replicas.values())
            if (description := replica.description)
        }

    def explain(
        self,
        tokens: TokenIds,
        model: str,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> dict[str, Explanation]:
        """For every worker, how far the prompt matches and why it goes no further."""
        found = self._survey(tokens, model, adapter, salt, media)
        scopes = self._scopes(model)
        explanations = {}
        for name, status in self.workers().items():
            *_, matched, reach = found.get(name, (0, 0))
            if status.model in scopes:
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
    ) -> Survey:
        marks = self._canonical.marks(media)
        found: Survey = {}
        for scope in self._scopes(model):
            state = self._canonical.first_state(scope, adapter, salt)
            found |= self._follower.index.survey(tokens, state, marks, reserve)
        return found

    def _check_process(self) -> None:
        if self._follower.forked:
            raise RuntimeError("a kvbus index does not survive a fork; call kvbus.connect() in the child")

    def _scopes(self, model: str) -> tuple[str, ...]:
        self._check_process()
        if scopes := self._follower.scopes.get(model):
            return scopes
        self._follower.warn_once(f"no worker serves the model {model!r}", self._why_unknown)
        return (model,)  # so that bad tokens are refused all the same

    def _why_unknown(self) -> str:
        known = sorted(self._follower.scopes)
        return f"the models are: {', '.join(known[:20])}" if known else "no worker is known"


def _by_tier(found: Survey) -> dict[str, TierMatch]:
    return {name: TierMatch(*hit[:-1]) for name, hit in found.items() if hit[_SLOWEST_TIER]}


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
