"""Where kvbus keeps what must outlast a process."""

import os
from pathlib import Path


def state_home() -> Path | None:
    """kvbus's folder under XDG_STATE_HOME, or None if the user has no home."""
    home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(home):  # the XDG specification says to ignore a relative path
        home = os.path.expanduser("~/.local/state")
    return Path(home, "kvbus") if os.path.isabs(home) else None
