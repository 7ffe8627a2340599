"""Tells an operator how a command to a bridge went."""

import sys
from collections.abc import Sequence

from kvbus.base.errors import KvbusError
from kvbus.stream.messages import Outcome


def print_outcomes(outcomes: Sequence[Outcome], done: str) -> None:
    """Print `done` for each worker that succeeded. If any failed, raise a KvbusError afterwards."""
    for outcome in outcomes:
        if not outcome.error:
            print(f"{outcome.worker}: {done}")
    for warning in dict.fromkeys(line for outcome in outcomes for line in outcome.warning.splitlines()):
        print(f"kvbus: {warning}", file=sys.stderr)
    if failed := [outcome for outcome in outcomes if outcome.error]:
        raise KvbusError(f"{', '.join(outcome.worker for outcome in failed)}: {failed[0].error}")
