"""How an engine spells a request's priority."""

from typing import NamedTuple


class PriorityForm(NamedTuple):
    """Relates an engine's `priority` to the router's levels, where 0 is usual and higher goes first.

    Attributes:
        apis: The APIs, as `api_of` names them, to whose bodies the router may add a `priority`.
        header: A header that overrides that field, if the engine has one.
        usual: The engine's value for level 0.
        step: What each higher level adds to that. It is negative if the engine serves the lowest first.
        lowest: The lowest value that the engine accepts.
        highest: The highest.
    """

    apis: tuple[str, ...] = ()
    header: str | None = None
    usual: float = 0
    step: float = 1
    lowest: float = -(2**31)
    highest: float = 2**31 - 1

    def level_of(self, value: float) -> float:
        """Return the router's level for the engine's `value`."""
        return round((value - self.usual) / self.step, 6)

    def value_of(self, level: float) -> float:
        """Return the engine's value for this `level`. With a whole `step`, it is an integer."""
        value = min(max(self.usual + level * self.step, self.lowest), self.highest)
        return round(value) if self.step == round(self.step) else round(value, 6)
