"""How sure the bridge can be that an event endpoint belongs to an engine."""

from enum import IntEnum


class Evidence(IntEnum):
    """How an endpoint came to be taken for an engine's, from the weakest to the strongest."""

    DOUBTFUL = 0
    ASSUMED = 1
    REPORTED = 2
    CONFIGURED = 3
