"""Reads a request's priority, and words it for each engine. No I/O."""

import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

from kvbus.http.errors import InvalidRequest
from kvbus.plugin import Body, PriorityForm
from kvbus.plugin.registry import installed
from kvbus.upstream.plugin_calls import priority_form_of

_FIELD = "priority"


class Priority(NamedTuple):
    """A request's priority.

    Attributes:
        level: 0 is usual, and higher goes first.
        is_as_given: Whether the client's own words mean this level to the engines, so that they can stay.
        given_headers: The client's headers in which some engine would read a priority.
    """

    level: float = 0
    is_as_given: bool = True
    given_headers: Collection[str] = ()

    def fields_for(self, engine: str, api: str, body: Body) -> Body:
        """The changes to the body for a worker of this engine."""
        if self.is_as_given:
            return {}
        form = priority_form_of(engine)
        is_needed = body.get(_FIELD) is not None or (self.level and api in form.apis)
        return {_FIELD: form.value_of(self.level)} if is_needed else {}

    def headers_for(self, engine: str, api: str) -> Mapping[str, str]:
        """The headers to set for a worker of this engine."""
        if self.is_as_given or not (form := priority_form_of(engine)).header:
            return {}
        is_needed = form.header in self.given_headers or (self.level and api not in form.apis)
        return {form.header: str(form.value_of(self.level))} if is_needed else {}


USUAL = Priority()


def is_given(body: Body, headers: Mapping[str, str]) -> bool:
    return body.get(_FIELD) is not None or any(name in headers for name in _all_headers())


def read(
    body: Body, headers: Mapping[str, str], engines: Collection[str], assigned: float | None, highest: float
) -> Priority:
    """A client writes it as the model's `engines` take it, or with the highest first if they differ.

    `assigned` is a level that a gateway has given the request, and `highest` is the most that its tenant may have.
    """
    forms = {priority_form_of(engine) for engine in engines}
    form = next(iter(forms)) if len(forms) == 1 else PriorityForm()
    value = headers[form.header] if form.header and form.header in headers else body.get(_FIELD)
    asked = 0 if value is None else form.level_of(_number(value))
    level = min(asked if assigned is None else assigned, highest)
    # An engine may ignore its header on some routes, and it may be repeated, so it is always written anew.
    given_headers = [name for name in _all_headers() if name in headers]
    is_unambiguous = len(forms) == 1 and not given_headers
    return Priority(level, is_as_given=is_unambiguous and level == asked, given_headers=given_headers)


def _number(value: object) -> float:
    try:
        number = float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidRequest("the request's priority must be a number; correct it, or leave it out")
    return number


@cache
def _all_headers() -> Collection[str]:
    return {header for engine in installed().added if (header := priority_form_of(engine).header)}
