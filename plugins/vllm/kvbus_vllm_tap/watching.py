"""Runs the tap's code after the engine's own, in such a way that the tap cannot harm the engine."""

import functools
import threading
from collections.abc import Callable
from typing import Any


class Watcher:
    """Hooks run under `lock`, which the server's thread takes only to capture a snapshot.

    The first exception from a hook goes to `on_error`, and no hook runs after that.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.lock = threading.RLock()
        self.is_on = True
        self._on_error = on_error

    def after(self, owner: Any, method: str, hook: Callable[..., None]) -> None:
        """Wrap a method of one object. `hook` is given its result, and then its arguments as they were passed."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._run(hook, (result, *args), kwargs)
            return result

        setattr(owner, method, watched)

    def run(self, hook: Callable[..., None], *args: Any) -> None:
        self._run(hook, args, {})

    def _run(self, hook: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self.lock:
            if self.is_on:
                try:
                    hook(*args, **kwargs)
                except Exception as error:
                    self.is_on = False
                    self._on_error(error)
