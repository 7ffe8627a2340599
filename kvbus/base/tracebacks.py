"""Says where an exception was raised without quoting it.

The text of an exception from a plugin may hold prompt tokens or a cache salt, so it must never reach a
log. Its type and its place in the source code are enough to find the bug. Only a `RefusedError` is quoted,
because kvbus wrote its text.
"""

import sys
from traceback import walk_tb
from types import FrameType

from kvbus.base.errors import RefusedError

# The packages through which kvbus calls a plugin.
_NOT_PLUGINS = frozenset({"kvbus", "pluggy", *sys.stdlib_module_names})


def type_and_place(error: BaseException) -> str:
    """Describe a caught exception, like "KeyError at /src/kvbus_toy.py:45 in apply".

    The place is the innermost frame. If that is inside kvbus or a library, the plugin's own innermost
    frame follows it. The plugin is taken to be the first other package that kvbus called. A `RefusedError`
    gives its text and the plugin's frame instead.
    """
    frames = list(walk_tb(error.__traceback__))
    plugin = next((name for frame, _ in frames if (name := _package(frame)) not in _NOT_PLUGINS), None)
    own_frames = [(frame, line) for frame, line in frames if _package(frame) == plugin]
    if isinstance(error, RefusedError):  # where kvbus noticed is of no use to the plugin's author
        return f"{error}, at {_place(*own_frames[-1])}" if own_frames else str(error)
    description = f"{type(error).__name__} at {_place(*frames[-1])}"
    if own_frames and own_frames[-1] != frames[-1]:
        description += f", called from {_place(*own_frames[-1])}"
    return description


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _place(frame: FrameType, line: int) -> str:
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
