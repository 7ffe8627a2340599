"""Which part a prefill or decode worker can play in a request. No I/O."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from kvbus.upstream.apis import LISTED
from kvbus.upstream.plugin_calls import hand_off_for
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.worker import EngineWorker

_Worker = TypeVar("_Worker", bound=EngineWorker)


def pairings(
    workers: Iterable[_Worker], others: Iterable[_Worker]
) -> Iterator[tuple[list[_Worker], list[_Worker]]]:
    """Groups of the `workers`, each with those of the `others` with which it can exchange blocks, if there are any."""
    other_groups = _by_release(others)
    for (kind, release), alike in _by_release(workers).items():
        hand_off = hand_off_for(alike[0])
        partners = [
            other
            for (other_kind, other_release), group in other_groups.items()
            if other_kind == kind and (not hand_off or hand_off.works_between(release, other_release))
            for other in group
        ]
        if partners:
            yield alike, partners


def _by_release(workers: Iterable[_Worker]) -> dict[tuple[tuple[str, str], str], list[_Worker]]:
    groups: dict[tuple[tuple[str, str], str], list[_Worker]] = {}
    for worker in workers:
        groups.setdefault((worker.kind, worker.release), []).append(worker)
    return groups


class Splitting:
    """Asks each engine's plugin once, however many workers it has."""

    def __init__(self, body: RequestBody, *, is_watched: bool) -> None:
        """`is_watched` says that a `HandOffExchange` will run any hand-off, and not a sidecar."""
        self._body = body
        # Only a stream shows when the decode worker has taken the prompt, and only to the one who sent it.
        self._shows_a_delay = is_watched and body.is_streamed
        self._splits: dict[str, bool] = {}  # by engine
        self._decodes_alone: dict[str, bool] = {}

    def splits_on(self, worker: EngineWorker) -> bool:
        """Whether this is a prefill or decode worker that can take its leg of the request."""
        body = self._body
        is_batch = body.api.by_cache and not (body.facts.is_single or body.facts.token_ids)
        if body.api is LISTED or is_batch or not (hand_off := hand_off_for(worker)):
            return False
        if worker.engine not in self._splits:
            self._splits[worker.engine] = hand_off.splits(body.path, body.fields)
        return self._splits[worker.engine] and not self.may_be_read_late_on(worker)

    def may_be_read_late_on(self, worker: EngineWorker) -> bool:
        """Whether the router could not keep a hand-off through this worker from being read late."""
        hand_off = hand_off_for(worker)
        return not self._shows_a_delay and hand_off is not None and hand_off.reads_late(worker.release)

    def decodes_alone_on(self, worker: EngineWorker) -> bool:
        """Whether this is a decode worker that can serve the whole request."""
        if worker.role != "decode" or not (hand_off := hand_off_for(worker)):
            return False
        if worker.engine not in self._decodes_alone:
            self._decodes_alone[worker.engine] = hand_off.decodes_alone(self._body.path, self._body.fields)
        return self._decodes_alone[worker.engine]
