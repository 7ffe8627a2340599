"""Turns the operator's hot prompts into token ids, with each engine's own tokenizer."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from kvbus.base.throttle import FirstTimes
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.late_start.prompt_file import HotPrompt
from kvbus.bridge.late_start.recognizer import KnownPrompt
from kvbus.upstream.engine_http import EngineHttp
from kvbus.upstream.tokenizer.saved_requests import CannotTokenize, possible_prompts
from kvbus.upstream.worker import EngineWorker

log = logging.getLogger("kvbus")


class HotPrompts:
    """The engines that serve one model share its tokens, and so also the hashes that are computed from them."""

    def __init__(self, prompts: Sequence[HotPrompt]) -> None:
        self._prompts = prompts
        self._known: dict[tuple[str, str, int], list[KnownPrompt]] = {}  # by plugin, model and prompt
        self._warned = FirstTimes()

    async def for_engine(self, profile: Profile, http: EngineHttp) -> list[KnownPrompt]:
        """The prompts that this engine may be sent. If it cannot be reached, that is a KvbusError."""
        found: list[KnownPrompt] = []
        worker = EngineWorker(
            name=profile.instance,
            url=http.url,
            engine=profile.engine.name,
            model=profile.model,
            aliases=profile.aliases,
            adapters=profile.adapters,
        )
        mine = [
            (number, hot) for number, hot in enumerate(self._prompts) if worker.serves(hot.body.get("model"))
        ]
        for number, hot in mine:
            key = worker.engine, worker.model, number
            # A refusal is not kept, because another engine of this model may be able to tokenize the prompt.
            if key not in self._known and (prompts := await self._prepare(hot, worker, http)):
                self._known[key] = prompts
            found += self._known.get(key, ())
        if not mine:
            self._warn(f"no hot prompt is for the model {profile.model!r}; check the `model` of each line")
        return found

    async def _prepare(self, hot: HotPrompt, worker: EngineWorker, http: EngineHttp) -> list[KnownPrompt]:
        """If the engine or its plugin cannot use this prompt, log that and return nothing."""
        try:
            prompts = await possible_prompts(hot.body, worker, http)
        except CannotTokenize as error:
            self._warn(f"{hot.where} is left out for {worker.name} ({error}); correct it, or give token ids")
            return []
        # The engine's hash of a media item needs its length, which no route gives.
        return [KnownPrompt(replace(prompt, media=())) for prompt in prompts]

    def _warn(self, text: str) -> None:
        if self._warned.allows(text, time.monotonic()):
            log.warning("%s", text)
