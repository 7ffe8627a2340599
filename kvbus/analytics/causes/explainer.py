"""Works out, as a prompt is routed, why each of its tokens would miss. The engine's hit then says which did."""

from collections.abc import Sequence

from msgspec import Struct

from kvbus.analytics.causes.account import Account, Change
from kvbus.analytics.causes.conversations import Conversations, Earlier
from kvbus.analytics.causes.history import BlockHistory, Fate
from kvbus.analytics.report import Cause
from kvbus.base.hashing import CanonicalHash
from kvbus.base.terms import LIVE
from kvbus.consumer.block_index import BlockIndex
from kvbus.consumer.prompts import TokenPrompt
from kvbus.native import _native
from kvbus.selection.jobs import longest_match, matched_tokens
from kvbus.selection.terms import Matches
from kvbus.stream.messages import Description
from kvbus.upstream.turns import Turns

_USUAL_BLOCK = 16  # tokens, until a worker has said
_LONGEST_UNSEEN = (
    512  # tokens after a prompt's last known block: small blocks are sampled, and a trace's ids are coarse
)
_NO_TURNS = Turns()

# The end of a stretch of a prompt, in tokens, and its cause. A number stands for a removal of blocks.
_Stretch = tuple[int, Cause | int]


class RoutedPrompt(Struct, kw_only=True):
    """A prompt, at the moment when its worker is chosen.

    Attributes:
        prompt: Its `model` is not used, as that may be an alias.
        length: In tokens.
        predicted: The tokens that the index says this worker has.
        matches: The same for every worker.
        tenant_salt: The salt of its tenant's requests that give none of their own.
        earlier: Its conversation's last prompt, if that is known without `turns`.
    """

    prompt: TokenPrompt
    length: int
    worker: str
    description: Description
    predicted: int
    matches: Matches
    tenant_salt: str | None = None
    turns: Turns = _NO_TURNS
    earlier: Earlier | None = None


class _Hashed(Struct):
    owner: int
    turns: Turns
    block_size: int
    blocks: _native.PromptBlocks
    plain_blocks: _native.PromptBlocks  # the same text, with no adapter and none of the client's salt
    known_tokens: int = 0  # whose blocks have a fate already


class Lookup(Struct):
    """What was known of a prompt when it was routed. It holds no token."""

    length: int
    predicted: int
    curve: Sequence[int]
    _explainer: "Explainer"
    _hashed: _Hashed | None
    _stretches: list[_Stretch]
    _reusable: int  # what an endless cache would have given
    _change: Change | None

    def computed(self) -> None:
        """Say that the worker has computed the prompt, so that later ones are compared with it."""
        if hashed := self._hashed:
            self._hashed = None
            self._explainer.remember(hashed, self.length)

    def account(self, reported: int | None) -> Account:
        """`reported` is the engine's hit, if it gave one. Otherwise the prediction stands in for it."""
        self.computed()
        at = cached = self.predicted if reported is None else reported
        misses: dict[Cause, int] = {}
        for end, why in self._stretches:
            if end > at:
                cause = self._explainer.history.why_removed(why) if isinstance(why, int) else why
                misses[cause] = misses.get(cause, 0) + end - at
                at = end
        return Account(
            basis="prediction" if reported is None else "usage",
            prompt_tokens=self.length,
            cached_tokens=cached,
            best_cached_tokens=max(cached, self._reusable),
            misses=misses,
            curve=self.curve,
            change=self._change if "changed_prompt" in misses else None,
        )


class Explainer:
    """`id_tokens` is the tokens that each id of a prompt stands for. In a replay, an id is a whole block."""

    def __init__(
        self, canonical: CanonicalHash, index: BlockIndex, history: BlockHistory, *, id_tokens: int = 1
    ) -> None:
        self._index = index
        self.history = history
        self._canonical = canonical
        self._id_tokens = id_tokens
        self._conversations = Conversations()

    def look_up(self, routed: RoutedPrompt, last_try: Lookup | None = None) -> Lookup:
        """Each stretch begins where those before it end, so the earlier causes take precedence."""
        described, length = routed.description, routed.length
        if not described.block_size:
            described = self.history.sized.get(described.model, described)
        block = described.block_size or _USUAL_BLOCK
        hashed = self._hash(routed, described, block)
        blocks = hashed.blocks
        usable = max(length - described.reserve, 0) // block * block
        stretches, has_other_scope = self._stretches_seen_before(routed, blocks)
        seen = hashed.known_tokens = stretches[-1][0]
        reusable = min(seen, usable)
        stretches = [(min(end, usable), why) for end, why in stretches] if seen > usable else stretches
        has_other_scope = has_other_scope or hashed.plain_blocks is not blocks
        if has_other_scope and (runs := self.history.fates.recall(hashed.plain_blocks, seen)):
            seen = runs[-1][0]
            stretches.append((min(seen, usable), "other_scope"))
        change = None
        if seen >= blocks.end:
            stretches.append((length, "partial_block"))
        elif earlier := routed.earlier or self._conversations.earlier(
            hashed.owner, routed.turns, hashed.plain_blocks, block
        ):
            end = min(earlier.tokens, length)
            if earlier.part:
                change = Change(earlier.part, earlier.message, offset=seen, earlier_tokens=earlier.tokens)
                stretches.append((end, "changed_prompt"))
            else:  # any more than the end of that prompt is blocks that have been forgotten
                stretches.append(
                    (end, "partial_block" if end - seen < block + _LONGEST_UNSEEN else "unknown")
                )
        stretches.append((length, "new_text"))
        curve = last_try.curve if last_try else self.history.use(described.model, blocks, usable)
        return Lookup(length, routed.predicted, curve, self, hashed, stretches, reusable, change)

    def remember(self, hashed: _Hashed, length: int) -> None:
        self.history.fates.note_prompt(hashed.blocks, hashed.known_tokens, False)
        if hashed.plain_blocks is not hashed.blocks:
            self.history.fates.note_prompt(hashed.plain_blocks, 0, True)
        self._conversations.remember(
            hashed.owner, hashed.turns, length, hashed.plain_blocks, hashed.block_size
        )

    def _hash(self, routed: RoutedPrompt, described: Description, block: int) -> _Hashed:
        canonical, prompt = self._canonical, routed.prompt
        marks = canonical.marks(prompt.media) if prompt.media else ()
        sizes = block // self._id_tokens, described.lookahead, self._id_tokens
        owner = canonical.first_state(described.model, None, routed.tenant_salt)
        blocks = plain_blocks = _native.PromptBlocks(canonical.native, prompt.ids, owner, marks, *sizes)
        if prompt.adapter or prompt.salt != routed.tenant_salt:
            state = canonical.first_state(described.model, prompt.adapter, prompt.salt)
            blocks = _native.PromptBlocks(canonical.native, prompt.ids, state, marks, *sizes)
        return _Hashed(owner, routed.turns, block, blocks, plain_blocks)

    def _stretches_seen_before(
        self, routed: RoutedPrompt, blocks: _native.PromptBlocks
    ) -> tuple[list[_Stretch], bool]:
        """The stretches that the fleet has had under this adapter and salt, and whether another's text follows."""
        history = self.history
        own = history.lives.get(routed.worker)
        matched = routed.predicted
        stretches: list[_Stretch] = [
            (matched, "evicted_waiting" if own and own.is_never_too_high else "unknown")
        ]
        most = matched
        # Another worker seldom has more, and the loop is slow in a large fleet.
        if longest_match(routed.matches) > matched:
            for name, match in routed.matches.items():
                tokens = matched_tokens(match)
                if tokens > most and (other := history.lives.get(name)) and other.is_never_too_high:
                    most = tokens
        if most > matched:
            stretches.append((most, "elsewhere"))
        if history.has_missing_states and (held := self._held_without_state(routed)) > most:
            stretches.append((most := held, "no_state"))
        for end, fate, number in history.fates.recall(blocks, most):
            if fate == Fate.OTHER_SCOPE:
                return stretches, True
            if fate == Fate.SENT or not own or own.description.state != LIVE:
                stretches.append((end, "unknown"))
            elif fate == Fate.REMOVED:
                stretches.append((end, number))
            else:
                stretches.append((end, history.why_not_matched(fate, number, own)))
        return stretches, False

    def _held_without_state(self, routed: RoutedPrompt) -> int:
        """The most tokens that a worker holds and cannot resume at. A block's fate tells of only one worker."""
        canonical, prompt = self._canonical, routed.prompt
        state = canonical.first_state(routed.description.model, prompt.adapter, prompt.salt)
        most = 0
        for name, (*_, matched, held) in self._index.survey(
            prompt.ids, state, canonical.marks(prompt.media), True
        ).items():
            life = self.history.lives.get(name)
            if held > matched and life and life.description.accuracy == "exact":
                most = max(most, held * self._id_tokens)
        return most
