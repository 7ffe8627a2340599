"""Has an engine render the very request. That is exact, and gives the hashes of any images."""

import itertools
import time
from collections.abc import Mapping, Sequence

from kvbus.upstream.apis import Api
from kvbus.upstream.offload import Offloader
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer import routes
from kvbus.upstream.tokenizer.asking import Asker, Question
from kvbus.upstream.tokenizer.routes import Tokens
from kvbus.upstream.worker import EngineWorker

_RECHECK = 60.0  # seconds before an engine that has its render route off is asked again
_NO_RENDER_ROUTE = (403, 404, 405, 501)


class Renderer:
    """Finds the engines that have their render routes on. One is enough for a fleet."""

    def __init__(self, asker: Asker, offloader: Offloader) -> None:
        self._asker = asker
        self._offloader = offloader
        self._trials = itertools.count()

    async def render(
        self, body: RequestBody, workers: Sequence[EngineWorker], headers: Mapping[str, str], patience: float
    ) -> Tokens | None:
        """None if no worker renders it. One that is over `patience` seconds slower than usual is not waited for."""
        if not (path := body.dialect(workers[0].engine).render(body.fields)):
            return None
        now = time.monotonic()
        able = [worker for worker in workers if body.can_be_sent_to(worker)] if body.adapter else workers
        able = _with_room_for(body, able)
        proven = [worker for worker in able if path in worker.renders]
        untested = [w for w in able if path not in w.renders and now >= w.no_render_until.get(path, now)]
        asked = proven or [worker for worker in untested if path not in worker.no_render_until]
        if len(asked) < len(able) and all(self._asker.delay(worker) > patience for worker in asked):
            untested += [worker for worker in asked if now >= worker.no_render_until.get(path, now)]
            asked = []
        if untested and (proven or not asked):
            self._try_out(untested[next(self._trials) % len(untested)], body, path, headers)
        if not asked:
            return None
        return await self._ask(asked, Question(path, headers, body.for_worker), body.api, body.adapter)

    def _try_out(
        self, worker: EngineWorker, body: RequestBody, path: str, headers: Mapping[str, str]
    ) -> None:
        payload = body.for_worker(worker)  # the request will have freed its body before the trial runs
        question = Question(path, headers, lambda _: payload)

        async def trial() -> None:
            worker.no_render_until[path] = time.monotonic() + _RECHECK / 10
            await self._ask([worker], question, body.api, body.adapter)

        self._asker.try_out(trial)

    async def _ask(
        self, workers: Sequence[EngineWorker], question: Question, api: Api, adapter: str | None
    ) -> Tokens | None:
        path = question.path
        worker, status, answer = await self._asker.ask(workers, question)
        if status == 200:
            tokens = await self._offloader.run(len(answer), routes.read_rendered, worker.engine, api, answer)
            if tokens:
                worker.renders.add(path)
                return tokens
        # An engine that has rendered before and now answers 404 has more likely lost the request's adapter.
        # A 501 from it is about that one request too.
        is_about_the_request = path in worker.renders and (status == 501 or (status == 404 and adapter))
        if status in (200, *_NO_RENDER_ROUTE) and not is_about_the_request:
            worker.renders.discard(path)
            worker.no_render_until[path] = time.monotonic() + _RECHECK
        return None


def _with_room_for(body: RequestBody, workers: Sequence[EngineWorker]) -> Sequence[EngineWorker]:
    """A render route refuses a prompt that is too long for its own worker. Text has at most a token for each byte."""
    if all(worker.context_length == workers[0].context_length for worker in workers):
        return workers
    needed = min(len(body.raw), max(worker.context_length for worker in workers))
    return [worker for worker in workers if worker.context_length >= needed]
