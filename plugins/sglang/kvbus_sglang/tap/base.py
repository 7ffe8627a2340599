"""What every tap does: watch one cache, add a report to each of its batches, and stop at any error."""

import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any

from kvbus_sglang.tap.carrier import carrier_type

log = logging.getLogger("kvbus.tap")


class Uncovered(Exception):
    """The engine does something that the tap cannot follow. The text is published."""


def after_method(kind: type, name: str, hook: Callable[..., None]) -> None:
    """Call `hook` with the values of a method's arguments once it returns, for every instance of a class."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            hook(*args, *kwargs.values())
        except Exception as error:
            log.warning("kvbus window tap is off: %s after %s", type(error).__name__, original.__qualname__)
        return result

    setattr(kind, name, wrapper)


class Tap:
    """By itself it follows nothing, and only says that it is off."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.window = self.page = 0
        self.live: list[int] = []  # the pages that gained their window KV since the last batch
        self.dead: list[int] = []  # and those that lost it
        self.off: str | None = None
        self._news = True  # of the tap itself, which is worth a batch of its own
        self._carrier = carrier_type()
        self._stock = cache.take_events

    def attach(self) -> None:
        """Set `window` and `page`, and watch the cache."""
        raise Uncovered("it does not cover this cache class in this release of SGLang")

    def settle(self) -> None:
        """Bring `live` and `dead` up to date, before a batch leaves."""

    def forget(self) -> None:
        """The cache was emptied, or the tap has stopped."""
        self.live, self.dead = [], []

    def events(self, stock: list[Any], report: dict[str, Any]) -> list[Any]:
        """The events that go before the report."""
        return stock

    def start(self, *, subclassed: bool) -> None:
        self.cache.take_events = self._take_events
        try:
            if subclassed:
                raise Uncovered(f"it does not cover {type(self.cache).__name__}")
            self.attach()
            log.info("kvbus window tap is on: window %d, page size %d", self.window, self.page)
        except Exception as error:
            self.stop(error)

    def stop(self, error: Exception) -> None:
        if self.off:
            return
        known = isinstance(error, Uncovered)
        # Another error's text might quote a token or a salt.
        self.off, self._news = str(error) if known else f"it met an error ({type(error).__name__})", True
        self.forget()
        where = "" if known else "\n" + "".join(traceback.format_tb(error.__traceback__))
        log.warning("kvbus window tap is off: %s%s", self.off, where)

    def watch(
        self,
        owner: Any,
        name: str,
        *,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        """Wrap a method of one object. Both hooks get its arguments, and `after` gets its result first."""
        original = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if before and not self.off:
                try:
                    before(*args, **kwargs)
                except Exception as error:
                    self.stop(error)
            result = original(*args, **kwargs)
            if after and not self.off:
                try:
                    after(result, *args, **kwargs)
                except Exception as error:
                    self.stop(error)
            return result

        setattr(owner, name, watched)

    def refuse(self, owner: Any, name: str, feature: str) -> None:
        """Stop if this method is ever called."""
        self.watch(owner, name, before=lambda *_, **__: self.stop(Uncovered(f"it does not cover {feature}")))

    def _take_events(self) -> list[Any]:
        stock: list[Any] = self._stock()
        try:
            if not self.off:
                self.settle()
        except Exception as error:
            self.stop(error)
        report: dict[str, Any] = {
            "window": self.window,
            "page": self.page,
            "live": self.live,
            "dead": self.dead,
        }
        if self.off:
            report = {"off": self.off}
        try:
            events = self.events(stock, report)
            if not (events or self.live or self.dead or self._news):
                return events
            self.live, self.dead, self._news = [], [], False
            return [*events, self._carrier([], "GPU", kvbus=report)]
        except Exception as error:
            self.stop(error)
            return stock  # the bridge takes a batch with no report to mean that the tap has stopped
