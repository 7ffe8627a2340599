"""Confirms an assumed endpoint: a prompt that was sent to the engine alone shows up in that endpoint's events."""

from collections import deque
from typing import NamedTuple

from kvbus.bridge.events.worker import BridgeWorker
from kvbus.plugin import Prompt, Scope, Tokens

_REMEMBERED = 8  # prompts for each endpoint


class _Sent(NamedTuple):
    worker: BridgeWorker
    prompt: Prompt


class EndpointProof:
    """Follows the prompts that a router sends, for one endpoint, until one of them proves whose it is."""

    def __init__(self) -> None:
        self._is_proven = False
        self._sent_here: deque[_Sent] = deque(maxlen=_REMEMBERED)
        self._sent_elsewhere: deque[Prompt] = deque(maxlen=8 * _REMEMBERED)

    def routed(self, worker: BridgeWorker | None, prompt: Prompt) -> None:
        """`worker` is the one behind this endpoint, or None if the prompt went to another."""
        if worker is None:
            self._sent_elsewhere.append(prompt)
        elif worker.state == "live" and worker.idle_ledger and not _is_named(worker, prompt):
            self._sent_here.append(_Sent(worker, prompt))

    def is_proven(self) -> bool:
        while not self._is_proven and (sent := next((s for s in self._sent_here if _is_named(*s)), None)):
            self._sent_here.remove(sent)
            # Another engine that was sent the same blocks may be the one that announced them.
            stored = _whole_blocks(*sent)
            self._is_proven = all(
                list(other.tokens[: len(stored)]) != stored for other in self._sent_elsewhere
            )
        return self._is_proven


def _whole_blocks(worker: BridgeWorker, prompt: Prompt) -> list[int]:
    """The tokens that decide the prompt's last whole block."""
    size = worker.ledger.native.block_size
    lookahead = worker.ledger.native.lookahead
    blocks = (len(prompt.tokens) - lookahead) // size if size else 0
    return list(prompt.tokens[: blocks * size + lookahead]) if blocks > 0 else []


def _is_named(worker: BridgeWorker, prompt: Prompt) -> bool:
    if not (ledger := worker.idle_ledger):  # it is asked again later
        return False
    tokens = _whole_blocks(worker, prompt)
    return bool(tokens and ledger.find(Tokens(tokens), scope=Scope(prompt.adapter, prompt.salt)))
