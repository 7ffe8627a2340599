"""A selector with three workers, and requests for it."""

import kvbus
from kvbus.selection import Policy, Request, Selector, Settings, Worker

SYSTEM = list(range(8192))


class Watcher(Policy):
    name = "watcher"
    seen: list = []  # noqa: RUF012

    def costs(self, candidates):
        self.seen[:] = candidates
        return [0.0] * len(candidates)


def selector(policy=None, accuracy="exact", **settings):
    made = Selector(policy, Settings(**settings), seed=1)
    made.set_workers(Worker(name, accuracy=accuracy) for name in "abc")
    return made


def prompt(tokens, name="r", **fields):
    return Request(name, len(tokens), hashes=kvbus.block_hashes(tokens, 64, "m"), **fields)


def serve(made, request, now, worker=None):
    choice = made.reserve(request, now, worker)
    made.release(request.id, now)
    return choice


def seen_on_a(made, now):
    made.select(Request("asked", 1), now)
    return made.policy.seen[0]
