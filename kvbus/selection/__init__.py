"""Chooses a worker for each request. It does no I/O and reads no clock. See docs/concepts.md."""

from kvbus.base.terms import Role
from kvbus.selection.catalog import make_policy, policies
from kvbus.selection.policy import Candidate, Policy
from kvbus.selection.selector import Selector
from kvbus.selection.terms import Choice, Load, NoWorker, QueueFull, Request, Settings, Worker

__all__ = [
    "Candidate",
    "Choice",
    "Load",
    "NoWorker",
    "Policy",
    "QueueFull",
    "Request",
    "Role",
    "Selector",
    "Settings",
    "Worker",
    "make_policy",
    "policies",
]
