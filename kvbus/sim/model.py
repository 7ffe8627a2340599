"""The model that a simulated server serves, and how it reads a request."""

from array import array
from dataclasses import dataclass, field

import msgspec

from kvbus.base.errors import KvbusError
from kvbus.plugin import Body, Scope
from kvbus.sim.rank import Generation, block_keys
from kvbus.sim.spec import Count, EngineSpec, Timing
from kvbus.sim.tokenizer import ByteTokenizer, Tokenizer, prompt_tokens


class NotFoundError(KvbusError):
    """A request names something that the server does not have."""


class _Fields(msgspec.Struct):
    """What the engine reads of a request to any API, apart from its prompt."""

    model: str | None = None
    cache_salt: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    ignore_eos: bool = False
    previous_response_id: str | None = None


@dataclass(kw_only=True)
class SimulatedModel:
    """A model, with the settings that it is served with.

    Only prompts are cached. An answer takes up blocks, but no later prompt can reuse them.

    Attributes:
        adapters: The LoRA adapters, which a request names as its model. They may change while it runs.
        answer_tokens: The length of an answer, unless the request sets a lower limit or `ignore_eos`.
        prefix_caching: Whether prompts are cached. If not, there are no events either.
    """

    name: str = "simulated"
    adapters: list[str] = field(default_factory=list)
    engine: EngineSpec = field(default_factory=EngineSpec)
    timing: Timing = field(default_factory=Timing)
    tokenizer: Tokenizer = field(default_factory=ByteTokenizer)
    answer_tokens: int = 16
    prefix_caching: bool = True
    _adapter_ids: dict[str, int] = field(default_factory=dict, init=False)

    def read(self, api: str, body: Body) -> Generation:
        """Return the work that a request to this API asks for, or raise a KvbusError that says what is wrong."""
        try:
            fields = msgspec.convert(body, _Fields)
        except msgspec.ValidationError as error:
            raise KvbusError(f"a field is malformed ({error}); correct it or leave it out") from None
        if fields.previous_response_id:
            raise NotFoundError("this engine stores no responses; send the whole conversation")
        scope = Scope(self._adapter(fields.model), fields.cache_salt or None)
        try:
            tokens = array("I", prompt_tokens(self.tokenizer, api, body))
        except (TypeError, OverflowError):
            raise KvbusError("the prompt is not one text or one list of token ids; send only one") from None
        limit = fields.max_completion_tokens or fields.max_output_tokens or fields.max_tokens
        is_cut_short = limit is not None and (fields.ignore_eos or limit < self.answer_tokens)
        output = limit if limit and is_cut_short else self.answer_tokens
        self._check_length(len(tokens), output)
        return Generation(
            prompt=len(tokens),
            output=output,
            keys=block_keys(tokens, self.engine.block_size, scope) if self.prefix_caching else (),
            tokens=tokens,
            scope=scope,
            adapter_id=self._adapter_ids[scope.adapter] if scope.adapter else None,
            is_cut_short=is_cut_short,
        )

    def _adapter(self, model: str | None) -> str | None:
        if model and model in self.adapters:
            self._adapter_ids.setdefault(model, len(self._adapter_ids) + 1)
            return model
        if model and model != self.name:
            raise NotFoundError("there is no such model; name one that /v1/models lists")
        return None

    def _check_length(self, prompt: int, output: int) -> None:
        if not prompt:
            raise KvbusError("the prompt is empty; send at least one token")
        # The scheduler would keep such a request, and all behind it, waiting for ever.
        if prompt + output - 1 > (capacity := self.engine.blocks * self.engine.block_size):
            raise KvbusError(f"the prompt and its answer exceed the cache's {capacity} tokens; shorten them")
