"""Who fills a router's queue, so that the tenant with most in it can be found at once."""

from collections import defaultdict
from collections.abc import Hashable

from kvbus.selection.admission.waiter import Waiter


class Occupancy:
    """
    Attributes:
        bytes: The size of all the waiting requests.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._waiters: dict[Hashable, dict[Waiter, None]] = {}  # each tenant's, oldest first
        self._tenants: defaultdict[int, dict[Hashable, None]] = defaultdict(
            dict
        )  # by their number of waiters
        self._most = 0

    def add(self, waiter: Waiter) -> None:
        tenant = waiter.job.request.tenant
        own = self._waiters.setdefault(tenant, {})
        own[waiter] = None
        self.bytes += waiter.size
        self._move(tenant, len(own) - 1, len(own))

    def remove(self, waiter: Waiter) -> None:
        tenant = waiter.job.request.tenant
        own = self._waiters[tenant]
        del own[waiter]
        self.bytes -= waiter.size
        self._move(tenant, len(own) + 1, len(own))
        if not own:
            del self._waiters[tenant]

    def to_displace(self, tenant: Hashable) -> Waiter | None:
        """The newest request of the tenant that has most, unless this one would then have as many."""
        if self._most <= len(self._waiters.get(tenant, ())) + 1:
            return None
        return next(reversed(self._waiters[next(reversed(self._tenants[self._most]))]))

    def _move(self, tenant: Hashable, before: int, after: int) -> None:
        if before:
            del self._tenants[before][tenant]
        if after:
            self._tenants[after][tenant] = None
        if after > self._most or not self._tenants[self._most]:
            self._most = after
