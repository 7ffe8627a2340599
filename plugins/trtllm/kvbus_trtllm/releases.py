"""How each release of the engine answers `POST /kv_cache_events`.

This was read from the engine's source, and the release numbers are inferred from the dates of its changes.
"""

import re

from kvbus.plugin import CheckedReleases, PollSource, PollWait

RELEASES = CheckedReleases("TensorRT-LLM", "1.3.0")

_UPGRADE = "upgrade to a late 1.3 release candidate or newer, which answers at once"

# Up to 1.1, the route gathers events until none has come for 2 s.
GATHERS = PollWait(
    idle=2.0,
    warning="this TensorRT-LLM, like 1.0 and 1.1, answers a poll only after 2 s without an event, "
    f"so under steady traffic kvbus sees none; {_UPGRADE}",
)
# In 1.2 and the early 1.3 candidates, it first blocks the server's event loop until an event comes, for up to
# 2 s. The pause halves the share of an idle server's time that this takes.
BLOCKS = PollWait(
    idle=4.0,
    pause=4.0,
    warning="this TensorRT-LLM, like 1.2, stops its whole HTTP server for up to 2 s on each poll that finds "
    f"no event, which delays its clients, so kvbus pauses for 4 s after such a poll; {_UPGRADE}",
)


def delays_every_event(version: str | None) -> bool:
    """Return whether this release answers a poll 2 s after its first event at the soonest, as `BLOCKS` describes."""
    return re.match(r"1\.2(?!\d)", version or "") is not None


def number_in(version: str | None) -> str | None:
    """Return the release that the body of /version names."""
    found = re.search(r"\d{1,9}\.\d{1,9}[\w.]{0,32}", version or "")
    return found[0] if found else None


def poll_source(url: str, version: str | None) -> PollSource:
    """Return the source for the server at `url`. `version` is the body of its /version, if it has one."""
    found = re.search(r"(\d{1,9})\.(\d{1,9})", version or "")
    release = (int(found[1]), int(found[2])) if found else None
    # The 1.3 candidates differ among themselves, so there the bridge goes by how the route answers.
    wait = None if release is None or release > (1, 2) else BLOCKS if release == (1, 2) else GATHERS
    return PollSource(f"{url}/kv_cache_events", wait=wait, known_waits=(GATHERS, BLOCKS), health="/version")
