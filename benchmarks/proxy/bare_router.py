"""Runs `kvbus` with the report's work taken out, which no option can do, to measure what that work costs."""

import os

from kvbus.cli import main
from kvbus.router.context import RequestContext
from kvbus.router.stages.placement import Placement
from kvbus.upstream.request_body import RequestBody

if __name__ == "__main__":
    steps = [(Placement, "_look_up"), (RequestContext, "_account")]
    if os.environ.get("WITHOUT_USAGE"):
        steps.append((RequestBody, "asking_for_usage"))
    for owner, name in steps:
        assert hasattr(owner, name), f"{name} has been renamed"
        setattr(owner, name, lambda *_: None)
    main()
