"""A worker as the receiver of requests, and the names by which a request asks for a model. No I/O."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kvbus.base.terms import Role


@dataclass(eq=False, kw_only=True)
class EngineWorker:
    """One data-parallel rank of an engine. Most fields mean what they do in `kvbus.WorkerStatus`."""

    name: str
    url: str  # empty if it is not known
    engine: str
    model: str
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    role: Role = "aggregated"
    rank: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    hand_off: Mapping[str, str | int | float] = field(default_factory=dict)
    release: str = ""  # this and the next are as in the stream's description
    hints: tuple[str, ...] = ()
    context_length: float = math.inf  # in tokens
    state: str = "live"
    fingerprint: str | None = None  # the `system_fingerprint` of its last usage chunk, which may be empty
    renders: set[str] = field(default_factory=set)  # the render routes that its engine has answered
    no_render_until: dict[str, float] = field(default_factory=dict)  # by path, for one that it has not

    @property
    def kind(self) -> tuple[str, str]:
        """Only workers of one kind can read each other's blocks."""
        return self.engine, self.model

    @property
    def known_names(self) -> tuple[Collection[str], Mapping[str, str]]:
        """Its models and adapters, as `split_model_name` takes them."""
        return (self.model, *self.aliases), dict.fromkeys(self.adapters, self.model)

    def serves(self, name: str | None) -> bool:
        """Whether a request with this `model` is for this worker's model. One that names none is."""
        models, adapters = self.known_names
        return not name or split_model_name(name, models, adapters)[0] in models

    def served_name(self, model: str | None) -> str:
        """A name by which the engine itself knows the model that a client called `model`."""
        if model and model in self.aliases:
            return model
        return self.aliases[0] if self.aliases else self.model


def split_model_name(
    name: str, models: Collection[str], adapters: Mapping[str, str]
) -> tuple[str, str | None]:
    """The model and adapter in a request's `model`, which is a model, an adapter, or MODEL:ADAPTER.

    `models` are the known names and aliases, and `adapters` gives the model of each known adapter. Either name may
    have colons of its own.
    """
    if name in models:
        return name, None
    if name in adapters:
        return adapters[name], name
    model = max((each for each in models if name.startswith(f"{each}:")), key=len, default=None)
    return (model, name[len(model) + 1 :] or None) if model else (name, None)
