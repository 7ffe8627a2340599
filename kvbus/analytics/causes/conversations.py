"""Finds a conversation's last prompt, even if its start has changed, and names the first part that differs.

It goes by the checksums of the request's parts, and keeps no text.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from kvbus.analytics.report import Part
from kvbus.native import _native
from kvbus.upstream.turns import Turns, size_of

_GENERATION_BYTES = 12 << 20  # two generations are kept
_PROMPT_BYTES = 800  # besides its checksums
_LATEST_MESSAGES = 12  # a turn adds an answer, and then perhaps the results of several tools


class Earlier(NamedTuple):
    """The last prompt of a request's conversation.

    Attributes:
        tokens: Its length.
        part: The first part that has changed since, or None if the request begins with all its whole blocks.
        message: The index of that part, if it is a message.
    """

    tokens: int
    part: Part | None = None
    message: int | None = None


class _Sent(Struct, gc=False, eq=False):
    system: int
    stamps: bytes
    tools: int
    messages: Sequence[int]
    first_turn: int
    tokens: int
    block_size: int
    last_hash: int


class Conversations:
    """The latest prompts. An `owner` stands for a model and a tenant, and only its own prompts are compared."""

    def __init__(self) -> None:
        self._newer: dict[int, _Sent] = {}
        self._older: dict[int, _Sent] = {}
        self._newer_bytes = 0

    def remember(
        self, owner: int, turns: Turns, tokens: int, blocks: _native.PromptBlocks, block_size: int
    ) -> None:
        parts = turns.parts
        messages = parts.messages
        if len(messages) <= parts.first_turn:
            return
        sent = _Sent(
            parts.system,
            turns.stamps,
            parts.tools,
            messages,
            parts.first_turn,
            tokens,
            block_size,
            blocks.last_hash,
        )
        newer = self._newer
        newer[owner ^ hash(turns.digests[-1])] = newer[owner ^ messages[-1]] = sent
        # Some clients change the last message once it is answered, and others cut all but the first.
        if len(messages) > parts.first_turn + 1:
            newer[owner ^ messages[-2]] = newer[owner ^ messages[parts.first_turn]] = sent
        self._newer_bytes += _PROMPT_BYTES + 8 * len(messages)
        if self._newer_bytes > _GENERATION_BYTES:
            self._older = newer
            self._newer = {}
            self._newer_bytes = 0

    def earlier(
        self, owner: int, turns: Turns, blocks: _native.PromptBlocks, block_size: int
    ) -> Earlier | None:
        if not (sent := self._find(owner, turns)):
            return None
        if not sent.last_hash or sent.last_hash in blocks:
            return Earlier(sent.tokens)
        changed = _first_difference(sent, turns)
        # With another size of block, the missing hash does not show that any token differs.
        if changed and changed.part == "template" and sent.block_size != block_size:
            return Earlier(sent.tokens)
        return changed

    def _find(self, owner: int, turns: Turns) -> _Sent | None:
        messages, first = turns.parts.messages, turns.parts.first_turn
        if len(messages) <= first:
            return None
        newer, older = self._newer, self._older
        keys: list[int] = []
        for at in range(len(messages) - 1, first - 1, -1)[:_LATEST_MESSAGES]:
            keys += hash(turns.digests[at]), messages[at]  # a prompt that this one continues wins a tie
        if len(messages) > first + _LATEST_MESSAGES:
            keys.append(messages[first])
        best, best_bytes = None, 0
        compared: list[_Sent] = []
        for key in keys:
            sent = newer.get(key ^ owner) or older.get(key ^ owner)
            if sent and sent not in compared:
                compared.append(sent)
                if (shared := _shared_bytes(sent, messages)) > best_bytes:
                    best, best_bytes = sent, shared
        return best


def _shared_bytes(sent: _Sent, messages: Sequence[int]) -> int:
    """The bytes of the earlier prompt's turns that the request also has, or 0 if it is another conversation."""
    own = set(sent.messages[sent.first_turn :])
    shared = own.intersection(messages)
    shared_bytes = sum(map(size_of, shared))
    has_gone_on = len(shared) >= 2 and len(messages) > len(sent.messages)
    return shared_bytes if has_gone_on or 2 * shared_bytes >= sum(map(size_of, own)) else 0


def _first_difference(sent: _Sent, turns: Turns) -> Earlier | None:
    parts = turns.parts
    pairs = enumerate(zip(sent.messages, parts.messages, strict=False))
    message = next((at for at, (before, now) in pairs if before != now), None)
    if sent.system != parts.system or (
        message is not None and message < max(parts.first_turn, sent.first_turn)
    ):
        return Earlier(sent.tokens, "system")
    if sent.tools != parts.tools:
        return Earlier(sent.tokens, "tools")
    if message is None:
        if len(parts.messages) < len(sent.messages) or parts.is_text:
            return None  # it has gone back to an earlier turn, or the end of a text has no checksum
        return Earlier(sent.tokens, "system" if sent.stamps != turns.stamps else "template")
    if message == len(parts.messages) - 1:
        return None  # another question after the same examples or history is new text
    return Earlier(sent.tokens, "prompt") if parts.is_text else Earlier(sent.tokens, "message", message)
