"""The routes that ask the index about a prompt."""

from kvbus.consumer.answers import Explanation
from kvbus.consumer.prompts import HashPrompt, TokenPrompt
from kvbus.http.errors import InvalidRequest, UnreadableRequest
from kvbus.http.server.messages import Response, json_response
from kvbus.router.api.prompts import FOREIGN_HASHES, prompt_of
from kvbus.router.api.shapes import InstanceScores, Match, Prompt, Query, Scores
from kvbus.router.core import RouterCore
from kvbus.router.server.routes import Call, Route, read_json


class QueryRoutes:
    def __init__(self, core: RouterCore) -> None:
        self._core, self._index = core, core.index
        self.routes = [
            Route("POST", "/query", self.query, Query, Scores),
            Route("POST", "/query_by_hash", self.query_by_hash, status=400),
            Route("POST", "/match", self.match, Prompt, dict[str, Match]),
            Route("POST", "/explain", self.explain, Prompt, dict[str, Explanation]),
        ]

    def query(self, call: Call) -> Response:
        """Cached tokens by instance and rank, as Dynamo's indexer gives them. The last token counts."""
        prompt = self._prompt_of_known_model(read_json(call, Query))
        answer = Scores()
        for name, (gpu, cpu, disk, remote) in prompt.match(self._index, reserve=False).items():
            if not (worker := self._core.tracker.description(name)):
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
        return json_response(answer)

    def query_by_hash(self, call: Call) -> Response:
        """Always refused: Dynamo's block hashes are not canonical hashes."""
        raise UnreadableRequest(FOREIGN_HASHES)

    def match(self, call: Call) -> Response:
        """The tokens that each worker would reuse. Workers with none are left out."""
        prompt = self._prompt_of_known_model(read_json(call, Prompt))
        return json_response(
            {
                name: Match(tiers.remote, *tiers, worker.accuracy)
                for name, tiers in prompt.match(self._index).items()
                if (worker := self._core.tracker.description(name))
            }
        )

    def explain(self, call: Call) -> Response:
        """For every worker, how far the prompt matches and why it goes no further."""
        prompt = self._prompt_of_known_model(read_json(call, Prompt))
        if not isinstance(prompt, TokenPrompt):
            raise InvalidRequest("/explain needs `token_ids`; /match takes `hashes`")
        return json_response(self._index.explain(*prompt))

    def _prompt_of_known_model(self, query: Query) -> TokenPrompt | HashPrompt:
        prompt = prompt_of(query, self._core.tenants)
        self._core.tracker.catch_up()
        self._core.tracker.serving(prompt.model)
        return prompt
