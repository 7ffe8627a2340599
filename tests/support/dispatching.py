"""A dispatcher with no I/O around it."""

from collections import deque

from kvbus.selection import Selector, Settings
from kvbus.selection.admission.waiter import Waiter
from kvbus.selection.dispatcher import Dispatcher


class Bus:
    """Stands in for the follower."""

    def __init__(self):
        self.heard_bookings, self.sent = deque(), []

    def send_bookings(self, router, loads):
        self.sent.append(loads)


class Clients:
    """Drives a dispatcher as the router does: a request that is woken tries again, in a later turn."""

    def __init__(self, workers, **settings):
        self.now = 0.0
        self.selector = Selector(settings=Settings(**settings), seed=1)
        self.dispatcher = Dispatcher(self.selector, lambda: self.now, Bus())
        self.dispatcher.set_workers(workers, announcers=[])
        self.booked = {}  # in the order of their booking
        self.tries = 0
        self._woken = deque()

    def submit(self, job, **fields):
        waiter = Waiter(job, **fields)
        waiter.wake = lambda: self._woken.append(waiter)
        self._try(waiter)
        return waiter

    def release(self, request):
        self.dispatcher.release(request)
        self.settle()

    def wait(self, seconds):
        self.now += seconds
        self.dispatcher.tick()
        self.settle()

    def run_one_turn(self):
        for _ in range(len(self._woken)):
            if self.selector.turns.has(waiter := self._woken.popleft()):
                self._try(waiter)

    def settle(self):
        while self._woken:
            self.run_one_turn()

    def _try(self, waiter):
        self.tries += 1
        if job := self.dispatcher.admit(waiter):
            self.booked[job.request.id] = self.dispatcher.book(job)
