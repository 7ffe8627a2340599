"""What every tap does: watch one cache, add a report to each of its batches, and stop at any error."""

import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any

from kvbus_sglang.tap.report_event import report_event_type

log = logging.getLogger("kvbus.tap")


class UnsupportedError(Exception):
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
            log.warning("kvbus cache tap is off: %s after %s", type(error).__name__, original.__qualname__)
        return result

    setattr(kind, name, wrapper)


class Tap:
    """Watches one cache, and appends a report to each batch of its events. Subclasses do the watching.

    This class itself is used on a cache that no subclass supports, and only reports that the tap is off.
    """

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.window = self.page = 0
        self.live: list[int] = []  # the pages that gained their window KV since the last batch
        self.dead: list[int] = []  # the pages that lost it
        self.off: str | None = None
        self._state_changed = True  # the tap has started or stopped, which is worth a batch of its own
        self._report_event = report_event_type()
        self._take_engine_events = cache.take_events

    def attach(self) -> None:
        """Set `window` and `page`, and watch the cache."""
        raise UnsupportedError("it does not cover this cache class in this release of SGLang")

    def describe(self) -> str:
        """Return what the tap reports, for the log."""
        return "window KV"

    def take_report(self) -> tuple[dict[str, Any], bool]:
        """Return the report for the batch that is about to leave, and whether any page has changed."""
        live, dead, self.live, self.dead = self.live, self.dead, [], []
        return {"window": self.window, "page": self.page, "live": live, "dead": dead}, bool(live or dead)

    def forget(self) -> None:
        """Drop all state, because the cache was emptied or the tap has stopped."""
        self.live, self.dead = [], []

    def events(self, engine_events: list[Any], report: dict[str, Any]) -> list[Any]:
        """Return the events that go before `report`, to which a subclass may add."""
        return engine_events

    def start(self, *, subclassed: bool) -> None:
        self.cache.take_events = self._take_events
        try:
            if subclassed:
                raise UnsupportedError(f"it does not cover {type(self.cache).__name__}")
            self.attach()
            log.info("kvbus cache tap is on: it reports %s, in pages of %d", self.describe(), self.page)
        except Exception as error:
            self.stop(error)

    def stop(self, error: Exception) -> None:
        if self.off:
            return
        known = isinstance(error, UnsupportedError)
        # Only our own errors are quoted, as the text of any other might hold a token or a salt.
        self.off, self._state_changed = (
            str(error) if known else f"it met an error ({type(error).__name__})",
            True,
        )
        self.forget()
        where = "" if known else "\n" + "".join(traceback.format_tb(error.__traceback__))
        log.warning("kvbus cache tap is off: %s%s", self.off, where)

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

    def stop_if_called(self, owner: Any, name: str, feature: str) -> None:
        """Stop the tap if this method is ever called, because it does not cover `feature`."""
        self.watch(
            owner, name, before=lambda *_, **__: self.stop(UnsupportedError(f"it does not cover {feature}"))
        )

    def _take_events(self) -> list[Any]:
        engine_events: list[Any] = self._take_engine_events()
        changed = False
        if not self.off:
            try:
                report, changed = self.take_report()
            except Exception as error:
                self.stop(error)
        if self.off:
            report = {"off": self.off}
        try:
            events = self.events(engine_events, report)
            if not (events or changed or self._state_changed):
                return events
            self._state_changed = False
            return [*events, self._report_event([], "GPU", kvbus=report)]
        except Exception as error:
            self.stop(error)
            return engine_events  # the bridge takes a batch with no report to mean that the tap has stopped
