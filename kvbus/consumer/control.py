"""Sends an operator's commands to a bridge."""

from collections.abc import Callable, Sequence
from time import monotonic

from msgspec.structs import replace

from kvbus.base import settings
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.consumer.bus_listener import listen
from kvbus.net.access import Access
from kvbus.stream.messages import Drain, Heartbeat, Outcome, Reset
from kvbus.stream.proofs import Prover

_TIMEOUT = 5.0  # seconds
_BLOCKS_PER_SECOND = 500_000  # a slow rate for writing a checkpoint, which the bridge does before it confirms
_UNCONFIRMED = "the bridge did not confirm; check that its second port can be reached, and try again"


async def reset(
    address: str, access: Access, worker: str, adapter: str | None, *, secret: bytes = b""
) -> list[Outcome]:
    """Ask a bridge to clear one worker, or every rank of an instance, and return how each went.

    With `adapter`, only that adapter's blocks are cleared. This returns once the bridge has answered. A bridge
    on a bus that admits strangers wants proof of its hash `secret`.

    Raises:
        KvbusError: The bus cannot be reached, no worker has that name, or the bridge does not answer.
    """

    def message(beat: Heartbeat) -> Reset:
        return Reset(beat.worker, beat.epoch, beat.sequence, adapter, wants_outcome=True)

    answers = await _command(address, access, secret, worker, message)
    return [_checked(outcome, adapter, beat.description.adapters) for beat, outcome in answers]


async def drain(
    address: str, access: Access, worker: str, *, drained: bool, secret: bytes = b""
) -> list[Outcome]:
    """As `reset`, but ask the bridge to mark the workers as drained, or as no longer so."""

    def message(beat: Heartbeat) -> Drain:
        return Drain(beat.worker, beat.epoch, beat.sequence, drained)

    return [outcome for _, outcome in await _command(address, access, secret, worker, message)]


async def _command(
    address: str, access: Access, secret: bytes, worker: str, message: Callable[[Heartbeat], Reset | Drain]
) -> list[tuple[Heartbeat, Outcome]]:
    async with listen(address, access, secret) as listener:
        heartbeats = {each.worker: each for each in await listener.take() if isinstance(each, Heartbeat)}
        asked = [beat for name, beat in heartbeats.items() if worker in (name, beat.description.instance)]
        if not asked:
            remedy = settings.suggest(worker, heartbeats) if heartbeats else "there are none on this bus"
            raise KvbusError(f"no worker is named {worker!r}; {remedy}")
        prover = Prover(canonical_hash(secret).proof_key)
        for beat in asked:
            request = prover.encode(message(beat), beat.challenge if secret else b"")
            listener.connection.command(listener.bridges[beat.worker], request)

        blocks = sum(beat.counters.get("names", 0) for beat in asked)
        deadline = monotonic() + _TIMEOUT + blocks / _BLOCKS_PER_SECOND
        outcomes: dict[str, Outcome] = {}
        while any(beat.worker not in outcomes for beat in asked):
            if problem := listener.connection.waiting_for():  # the bus has refused the request, or has broken
                raise KvbusError(problem)
            if monotonic() > deadline:
                raise KvbusError(_UNCONFIRMED)
            outcomes |= {each.worker: each for each in await listener.take() if isinstance(each, Outcome)}
        return [(beat, outcomes[beat.worker]) for beat in asked]


def _checked(outcome: Outcome, adapter: str | None, listed: Sequence[str]) -> Outcome:
    """A misspelt adapter clears nothing. It is not an error, as an adapter that is unloaded may have blocks too."""
    if outcome.error or not adapter or not listed or adapter in listed:
        return outcome
    doubt = f"the engine does not list the adapter {adapter!r}; {settings.suggest(adapter, listed)}"
    return replace(outcome, warning="\n".join(filter(None, (outcome.warning, doubt))))
