"""The operator's own names for the fleet's models, such as those that an agent asks for by default. No I/O."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from kvbus.base.errors import KvbusError
from kvbus.http.errors import NotFound
from kvbus.router.fleet.fleet import Fleet
from kvbus.upstream.worker import split_model_name


class Aliases:
    """Each of `given` is NAME=MODEL, or NAME alone for a fleet of one model. A bad one is a KvbusError.

    A `*` in NAME stands for any text. MODEL is anything that a client could ask for, so it may be an adapter.
    """

    def __init__(self, given: Iterable[str] = ()) -> None:
        self._models: dict[str, str] = {}
        for text in given:
            name, equals, model = (part.strip() for part in text.partition("="))
            if not name or (equals and not model):
                raise KvbusError(
                    f"the alias {text!r} is not NAME or NAME=MODEL; write it like gpt-5=org/model"
                )
            if self._models.setdefault(name, model) != model:
                raise KvbusError(f"the alias {name!r} is given for two models; keep one")
        self._patterns = [name for name in self._models if "*" in name]

    @property
    def names(self) -> list[str]:
        """Those that can be listed, as they have no `*`."""
        return [name for name in self._models if "*" not in name]

    def meaning(self, name: str, fleet: Fleet) -> str:
        """The fleet's name for what a client calls `name`. An alias never hides one of the fleet's own."""
        if not self._models or split_model_name(name, fleet.models, fleet.adapters)[0] in fleet.models:
            return name
        # A pattern must not turn a request for an adapter into one for the base model.
        matching = (each for each in self._patterns if ":" not in name and _matches(name, each))
        alias = name if name in self._models else next(matching, None)
        if alias is None or fleet.idle_model(name):
            return name
        if not fleet.workers:
            return self._models[alias] or name
        if model := self._models[alias] or fleet.only_model():
            return model
        raise NotFound(f"there are several models, so the operator must give the alias as {alias}=MODEL")


def _matches(name: str, pattern: str) -> bool:
    """Only `*` is special, as Claude Code has names like `sonnet[1m]`."""
    return fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern))
