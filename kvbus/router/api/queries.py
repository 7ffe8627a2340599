"""The routes that ask the index."""

from aiohttp import web

from kvbus.consumer.answers import Explanation
from kvbus.router import wire
from kvbus.router.prompts import FOREIGN_HASHES, Hashes, Tokens, prompt_of
from kvbus.router.shapes import InstanceScores, Match, Prompt, Query, Scores
from kvbus.router.watch import Watch
from kvbus.router.wire import Refusal, Route


class Queries:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._index = watch, watch.index
        self.routes = [
            Route("POST", "/query", self.query, Query, Scores),
            Route("POST", "/query_by_hash", self.query_by_hash, status=400),
            Route("POST", "/match", self.match, Prompt, dict[str, Match]),
            Route("POST", "/explain", self.explain, Prompt, dict[str, Explanation]),
        ]

    async def query(self, request: web.Request) -> web.Response:
        """Cached tokens by instance and rank, as Dynamo's indexer gives them. The last token counts."""
        prompt = self._known(await wire.read(request, Query))
        answer = Scores()
        for name, (gpu, cpu, disk, remote) in prompt.match(self._index, reserve=False).items():
            if not (worker := self._watch.describe(name)):
                continue
            key = (worker.instance or name) if worker.instance_id is None else str(worker.instance_id)
            if best := answer.instances.get(key):
                best.longest_matched, best.gpu = max(best.longest_matched, remote), max(best.gpu, gpu)
                best.cpu, best.disk = max(best.cpu, cpu), max(best.disk, disk)
            else:
                best = answer.instances[key] = InstanceScores(remote, gpu, {}, cpu, disk)
            if gpu:
                best.dp[str(worker.rank)] = gpu
                answer.scores[key] = best.dp
        return wire.answer(answer)

    async def query_by_hash(self, request: web.Request) -> web.Response:
        """Always refused: Dynamo's block hashes are not canonical hashes."""
        raise Refusal(400, FOREIGN_HASHES)

    async def match(self, request: web.Request) -> web.Response:
        """The tokens that each worker would reuse. Workers with none are left out."""
        prompt = self._known(await wire.read(request, Prompt))
        return wire.answer(
            {
                name: Match(tiers.remote, *tiers, worker.accuracy)
                for name, tiers in prompt.match(self._index).items()
                if (worker := self._watch.describe(name))
            }
        )

    async def explain(self, request: web.Request) -> web.Response:
        """For every worker, how far the prompt matches and why it goes no further."""
        prompt = self._known(await wire.read(request, Prompt))
        if not isinstance(prompt, Tokens):
            raise Refusal(422, "/explain needs `token_ids`; /match takes `hashes`")
        return wire.answer(self._index.explain(*prompt))

    def _known(self, query: Query) -> Tokens | Hashes:
        prompt = prompt_of(query)
        self._watch.serving(prompt.model)
        return prompt
