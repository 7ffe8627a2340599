"""The parts of the core that every request's placement uses."""

from collections.abc import Callable
from dataclasses import dataclass

from kvbus.consumer.index import Index
from kvbus.router.core.dispatch import Dispatcher
from kvbus.router.core.engines import Engines
from kvbus.router.core.fleet import Fleet
from kvbus.router.core.listings import ModelListings
from kvbus.router.core.outcomes import OutcomeRecorder
from kvbus.router.core.own_bridge import OwnBridge
from kvbus.router.core.retries import RetryBudget
from kvbus.router.core.stored_responses import StoredResponses
from kvbus.router.core.trace_file import TraceFile


@dataclass(frozen=True, kw_only=True)
class Routing:
    """One for the whole core."""

    index: Index
    fleet: Fleet
    dispatcher: Dispatcher
    outcomes: OutcomeRecorder
    engines: Engines
    bridge: OwnBridge
    listings: ModelListings
    stored: StoredResponses
    retries: RetryBudget
    clock: Callable[[], float]
    splits_requests: bool = True
    session_header: str | None = None
    trace: TraceFile | None = None
