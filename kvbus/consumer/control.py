"""Sends an operator's commands to a bridge."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from kvbus import bus
from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.bus.interfaces import Peer
from kvbus.net.access import Access
from kvbus.stream import codec
from kvbus.stream.messages import Drain, Heartbeat, Outcome, Reset

_TIMEOUT = 5.0  # seconds
_BLOCKS_PER_SECOND = 500_000  # a slow rate for writing a checkpoint, which the bridge does before it confirms


class _HeartbeatListener:
    """Keeps each worker's latest heartbeat, the bridge that sent it, and the outcome of a command."""

    models: frozenset[str] | None = None

    def __init__(self) -> None:
        self.latest: dict[str, tuple[Peer, Heartbeat]] = {}
        self.outcomes: dict[str, Outcome] = {}

    def receive(self, peer: Peer, payload: bytes) -> None:
        with suppress(codec.UnreadableError):
            for message in codec.decode(payload):
                if isinstance(message, Heartbeat):
                    self.latest[message.worker] = peer, message
                elif isinstance(message, Outcome):
                    self.outcomes[message.worker] = message

    def gone(self, peer: Peer) -> None:
        pass


async def reset(address: str, access: Access, worker: str, adapter: str | None) -> list[Outcome]:
    """Ask a bridge to clear one worker, or every rank of an instance, and return how each went.

    With `adapter`, only that adapter's blocks are cleared. This returns once the bridge has answered.

    Raises:
        KvbusError: The bus cannot be reached, no worker has that name, or the bridge does not answer.
    """

    def message(beat: Heartbeat) -> Reset:
        return Reset(beat.worker, beat.epoch, beat.sequence, adapter, wants_outcome=True)

    answers = await _command(address, access, worker, message)
    return [_checked(outcome, adapter, beat.description.adapters) for beat, outcome in answers]


async def drain(address: str, access: Access, worker: str, *, drained: bool) -> list[Outcome]:
    """As `reset`, but ask the bridge to mark the workers as drained, or as no longer so."""

    def message(beat: Heartbeat) -> Drain:
        return Drain(beat.worker, beat.epoch, beat.sequence, drained)

    return [outcome for _, outcome in await _command(address, access, worker, message)]


async def _command(
    address: str, access: Access, worker: str, message: Callable[[Heartbeat], Reset | Drain]
) -> list[tuple[Heartbeat, Outcome]]:
    listener = _HeartbeatListener()
    transport = bus.follow(address, listener, access)
    try:
        await _wait_until_solved(transport.waiting_for)
        names = [
            name for name, (_, beat) in listener.latest.items() if worker in (name, beat.description.instance)
        ]
        if not names:
            remedy = (
                settings.suggest(worker, listener.latest) if listener.latest else "there are none on this bus"
            )
            raise KvbusError(f"no worker is named {worker!r}; {remedy}")
        asked = [listener.latest[name] for name in names]
        for peer, beat in asked:
            transport.command(peer, codec.encode_one(message(beat)))

        def unanswered() -> str | None:
            if all(name in listener.outcomes for name in names):
                return None
            if problem := transport.waiting_for():  # the bus has refused the request, or has broken
                raise KvbusError(problem)
            return "the bridge did not confirm; check that its second port can be reached, and try again"

        blocks = sum(beat.counters.get("names", 0) for _, beat in asked)
        await _wait_until_solved(unanswered, _TIMEOUT + blocks / _BLOCKS_PER_SECOND)
        return [(beat, listener.outcomes[beat.worker]) for _, beat in asked]
    finally:
        await transport.close()


def _checked(outcome: Outcome, adapter: str | None, listed: Sequence[str]) -> Outcome:
    """A misspelt adapter clears nothing. It is not an error, as an adapter that is unloaded may have blocks too."""
    if outcome.error or not adapter or not listed or adapter in listed:
        return outcome
    doubt = f"the engine does not list the adapter {adapter!r}; {settings.suggest(adapter, listed)}"
    return replace(outcome, warning="\n".join(filter(None, (outcome.warning, doubt))))


async def _wait_until_solved(problem: Callable[[], str | None], timeout: float = _TIMEOUT) -> None:
    """Wait until `problem` returns None. On a timeout, raise what it returns as a KvbusError."""
    try:
        async with asyncio.timeout(timeout):
            while problem():
                await asyncio.sleep(0.01)
    except TimeoutError:
        if unsolved := problem():
            raise KvbusError(unsolved) from None
