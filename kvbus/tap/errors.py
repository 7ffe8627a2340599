"""Why a tap has switched itself off."""

import logging
import traceback

log = logging.getLogger("kvbus.tap")


class TapError(Exception):
    """The tap cannot go on. The text is published, so it must not contain a token or a salt."""


def report_off(error: Exception, part: str = "tap") -> str:
    """Log that the tap, or this `part` of it, is off, and return the reason to publish."""
    if isinstance(error, TapError):
        log.warning("The kvbus %s is off: %s", part, error)
        return str(error)
    # The text of any other exception might quote a token or a salt.
    reason = f"it met an error ({type(error).__name__})"
    log.warning(
        "The kvbus %s is off: %s\n%s", part, reason, "".join(traceback.format_tb(error.__traceback__))
    )
    return reason
