"""What a selector has done that other routers have yet to hear of."""

from collections import deque
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from kvbus.base.terms import MOST_SHARED_PREFIXES
from kvbus.selection.terms import Load
from kvbus.selection.working_set import Segments

_MOST_PROMPTS = 4


class News:
    """It is bounded, as nothing takes it from a router that is alone."""

    def __init__(self) -> None:
        self._changed: dict[str, None] = {}  # the workers whose bookings have changed
        self._prefixes: deque[tuple[str, tuple[int, int]]] = deque(maxlen=MOST_SHARED_PREFIXES)
        self._segments: deque[tuple[str, Segments]] = deque(maxlen=_MOST_PROMPTS)

    def note_change(self, worker: str) -> None:
        self._changed[worker] = None

    def note_prefixes(self, worker: str, prefixes: Iterable[tuple[int, int]]) -> None:
        self._prefixes.extend((worker, prefix) for prefix in prefixes)

    def note_segments(self, worker: str, segments: Segments) -> None:
        if segments:
            self._segments.append((worker, segments))

    def keep_only(self, workers: Collection[str]) -> None:
        self._changed = {name: None for name in self._changed if name in workers}

    def take(self, load_of: Callable[[str], Load]) -> dict[str, Load]:
        """Return the load of each worker that has changed, with what was sent there, and start afresh."""
        loads = {name: load_of(name) for name in self._changed}
        for name, prefix in self._prefixes:
            if load := loads.get(name):
                loads[name] = replace(load, prefixes=(*load.prefixes, prefix))
        for name, segments in self._segments:
            if load := loads.get(name):
                loads[name] = replace(load, segments=(*load.segments, *segments))
        self._changed.clear()
        self._prefixes.clear()
        self._segments.clear()
        return loads
