"""An operator's reset or drain, from the request to its answer. It does no I/O.

Both take one path: check who asks, change the worker, save it, and answer. A command counts as done
only once it is on disk, or a restart of the bridge would undo it.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvbus.base.hashing import LONGEST_NAME
from kvbus.bridge.events.feed import Feed
from kvbus.bridge.events.publisher import Publisher
from kvbus.bridge.events.ranks import Rank
from kvbus.bus.interfaces import Requester
from kvbus.stream import codec
from kvbus.stream.messages import Drain, Outcome, Reset

log = logging.getLogger("kvbus")

_SETTLING_TIME = 1.0  # seconds
_OPERATORS_ONLY = "the bridge takes this command only from operators; use an operator's login or key"
_UNSAVED = {
    Reset: "the blocks are cleared, but the bridge's state could not be written ({}), so a restart of the bridge may "
    "bring them back; mend that, and reset again",
    Drain: "routers have been told, but the bridge's state could not be written ({}), so a restart of the bridge would "
    "undo it; mend that, and run the command again",
}


@dataclass
class _Command:
    message: Reset | Drain
    feed: Feed
    rank: Rank
    requester: Requester
    largest: int  # the size of payload to aim for, in bytes
    save_by: float = 0.0  # until then, it waits for a reset to settle


class Commands:
    """Carries out commands on the workers of `feeds`, which gives those that are open. Call `tick` regularly.

    `save_now` is that of a `FeedStore`. `wall_clock` dates each command, in seconds since 1970.
    """

    def __init__(
        self,
        publisher: Publisher,
        feeds: Callable[[], Iterable[Feed]],
        save_now: Callable[[Feed, Callable[[str], None]], None],
        *,
        anyone_may_reset: bool = True,
        wall_clock: Callable[[], float] = float,
    ) -> None:
        self._publisher = publisher
        self._feeds = feeds
        self._save_now = save_now
        self._anyone_may_reset = anyone_may_reset
        self._wall_clock = wall_clock
        self._unsaved: list[_Command] = []

    def obey(
        self, message: Reset | Drain, largest: int, requester: Requester, *, unproven: str | None = None
    ) -> None:
        """A command for a worker that this bridge does not have gets no answer.

        `unproven` says why the requester's proof does not hold, if it needs one.
        """
        if not (found := self._find(message.worker)):
            return
        command = _Command(message, *found, requester=requester, largest=largest)
        if refusal := unproven or self._refusal(message, requester):
            self._answer(command, error=refusal)
            return
        self._apply(command)
        self._unsaved.append(command)
        self.tick()

    def tick(self) -> None:
        """Save the commands that are ready. A reset that is saved unsettled costs the worker its accuracy."""
        now = self._publisher.clock()
        commands, self._unsaved = self._unsaved, []
        for command in commands:
            if now < command.save_by and command.rank.sequencer.resets.unsettled:
                self._unsaved.append(command)
            else:
                self._save(command)

    def _find(self, name: str) -> tuple[Feed, Rank] | None:
        worker = self._publisher.workers.get(name)
        return next(
            ((feed, rank) for feed in self._feeds() for rank in feed.ranks.all if rank.worker is worker), None
        )

    def _refusal(self, message: Reset | Drain, requester: Requester) -> str | None:
        # A reset only makes the bridge claim less. A drain takes a worker out of service, so wherever the bus
        # can tell who is an operator, `reset_by` does not open it to others.
        is_open_to_all = self._anyone_may_reset and (isinstance(message, Reset) or not requester.has_roles)
        if not (requester.is_operator or is_open_to_all):
            return _OPERATORS_ONLY
        if isinstance(message, Reset) and len(message.adapter or "") > LONGEST_NAME:
            return f"the adapter's name has over {LONGEST_NAME} characters; check it"
        return None

    def _apply(self, command: _Command) -> None:
        message = command.message
        command.feed.commanded_at = max(int(self._wall_clock() * 1e6), command.feed.commanded_at + 1)
        if isinstance(message, Drain):
            log.info(
                "%s: %s by an operator",
                message.worker,
                "drained" if message.drained else "returned to service",
            )
            command.rank.worker.drained = message.drained
            self._publisher.changed(command.rank.worker)
            return
        of_adapter = f", of the adapter {message.adapter!r}" if message.adapter else ""
        log.info("%s: reset by an operator%s", message.worker, of_adapter)
        now = self._publisher.clock()
        command.feed.reset(command.rank, message.adapter, now)
        if command.rank.sequencer.state == "live":
            command.save_by = now + _SETTLING_TIME

    def _save(self, command: _Command) -> None:
        unsaved = _UNSAVED[type(command.message)]
        self._save_now(
            command.feed, lambda problem: self._answer(command, error=problem and unsaved.format(problem))
        )

    def _answer(self, command: _Command, *, error: str = "") -> None:
        """Consumers hear of the change before the operator does. schemas/README.md specifies the answers."""
        self._publisher.flush(command.largest)
        worker = command.rank.worker
        if isinstance(command.message, Reset):
            worker.counters["resets"] += not error
            command.requester.reply(codec.encode_one(self._publisher.heartbeat_of(worker)))
            if not command.message.wants_outcome:
                return
        outcome = Outcome(worker.identity.name, worker.stream.epoch, worker.stream.sequence, error)
        command.requester.reply(codec.encode_one(outcome))
