"""The workers that requests may go to. It outlives the index's knowledge of them, and does no I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbus.base.terms import LIVE
from kvbus.router.wire import Refusal
from kvbus.stream.messages import Description

UNHEARD = "unheard"  # the state of a worker whose bridge has gone quiet

_REMOVED_AFTER = 5.0  # seconds for which its bridge speaks of other workers alone
_FORGOTTEN_AFTER = 60.0  # seconds with no word from its bridge or its engine
_FAILURES, _REST = 3, 5.0  # so many failures in a row keep an engine out for so many seconds


class Heard(NamedTuple):
    description: Description
    state: str
    bridge: str


@dataclass(eq=False)
class Member:
    name: str
    description: Description
    state: str
    bridge: str
    alive_at: float  # the last word from its bridge or its engine
    left_out_since: float | None = None
    drained: bool = False
    reachable: bool = True
    failures: int = 0
    rests_until: float = 0.0
    reports_hits: bool = False  # whether any response has had `cached_tokens`

    @property
    def instance(self) -> str:
        return self.description.instance or self.name

    @property
    def healthy(self) -> bool:
        # With no URL to try, the bridge's word is all there is.
        return self.reachable if self.description.url else self.state != "down"


class Fleet:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.models: dict[str, list[Member]] = {}  # by a model's name or alias
        self.adapters: dict[str, str] = {}  # a listed adapter, to its model

    def sync(self, heard: Mapping[str, Heard], now: float, running: Iterable[str] = ()) -> list[str]:
        """Take in what the bridges say now; those `running` count even if silent. Gives who is forgotten."""
        changed = False
        for name, (description, state, bridge) in heard.items():
            member = self.members.get(name)
            before = member and member.description
            changed = changed or (before is not description and before != description)
            if not member:
                member = self.members[name] = Member(name, description, state, bridge, now)
            elif description.url != member.description.url or state == LIVE != member.state:
                member.reachable, member.failures, member.rests_until = True, 0, 0.0
            member.description, member.state, member.bridge = description, state, bridge
            member.alive_at, member.left_out_since = now, None

        bridges = {*running, *(each.bridge for each in heard.values())}
        gone = []
        for name in self.members.keys() - heard.keys():
            member = self.members[name]
            member.state = UNHEARD
            if member.bridge not in bridges:
                member.left_out_since = None
            elif member.left_out_since is None:
                member.left_out_since = now
            removed = member.left_out_since is not None and now - member.left_out_since > _REMOVED_AFTER
            if removed or now - member.alive_at > _FORGOTTEN_AFTER:
                gone.append(self.members.pop(name).name)
        if changed or gone:
            self._list_models()
        return gone

    def serving(self, model: str) -> Sequence[Member]:
        if members := self.models.get(model):
            return members
        if not self.members:
            raise Refusal(503, "no worker is known; check the bridge and the bus address")
        known = ", ".join(sorted(self.models)[:50])
        raise Refusal(404, f"no worker serves the model {model!r:.200}; the models are: {known}")

    def split(self, name: str) -> tuple[str, str | None]:
        """The model and adapter in a client's `model`: a model, an adapter, or MODEL:ADAPTER."""
        if name in self.models:
            return name, None
        if name in self.adapters:
            return self.adapters[name], name
        model = max((each for each in self.models if name.startswith(f"{each}:")), key=len, default=None)
        return (model, name[len(model) + 1 :] or None) if model else (name, None)

    def drain(self, name: str, drained: bool) -> list[Member]:
        """A worker, or every rank of an instance."""
        members = [member for member in self.members.values() if name in (member.name, member.instance)]
        if not members:
            raise Refusal(404, f"there is no worker or instance {name!r:.200}; GET /workers lists them")
        for member in members:
            member.drained = drained
        return members

    def in_doubt(self, now: float) -> set[str]:
        """The URLs of the engines that are due a health check."""
        return {
            url
            for member in self.members.values()
            if (url := member.description.url)
            and (member.state != LIVE or not member.reachable)
            and now >= member.rests_until
        }

    def checked(self, url: str, reachable: bool, now: float) -> None:
        for member in self._at(url):
            member.reachable = reachable and now >= member.rests_until
            if reachable:
                member.alive_at = now

    def failed(self, member: Member, now: float) -> None:
        """An engine that fails at once has no load, and would otherwise draw every request."""
        member.failures += 1
        if member.failures >= _FAILURES:
            member.reachable, member.rests_until = False, now + _REST

    def _at(self, url: str) -> Iterable[Member]:
        return (member for member in self.members.values() if member.description.url == url)

    def _list_models(self) -> None:
        scopes: dict[str, list[Member]] = {}
        names: dict[str, dict[str, None]] = {}
        self.adapters = {}
        for _, member in sorted(self.members.items()):
            description = member.description
            scopes.setdefault(description.model, []).append(member)
            for name in (description.model, *description.aliases):
                names.setdefault(name, {})[description.model] = None
            for adapter in description.adapters:
                self.adapters.setdefault(adapter, description.model)
        self.models = {
            name: [member for scope in meant for member in scopes[scope]] for name, meant in names.items()
        }
