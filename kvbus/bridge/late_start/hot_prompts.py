"""Turns the operator's hot prompts into token ids, with each engine's own tokenizer."""

import logging
import time
from collections.abc import Sequence

from kvbus.base.errors import KvbusError
from kvbus.base.throttle import FirstTimes
from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.events.profile import Profile
from kvbus.bridge.late_start.prompt_file import HotPrompt
from kvbus.bridge.late_start.recognizer import KnownPrompt
from kvbus.net.engine_http import EngineHttp, Refused
from kvbus.plugin import Prompt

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
        is_named = False
        for number, hot in enumerate(self._prompts):
            serves, adapter = _adapter_of(hot.body.get("model"), profile)
            if not serves:
                continue
            key, is_named = (profile.engine.name, profile.model, number), True
            # A refusal is not kept, because another engine of this model may be able to tokenize the prompt.
            if key not in self._known and (prompts := await self._prepare(hot, adapter, profile, http)):
                self._known[key] = prompts
            found += self._known.get(key, ())
        if not is_named:
            self._warn(f"no hot prompt is for the model {profile.model!r}; check the `model` of each line")
        return found

    async def _prepare(
        self, hot: HotPrompt, adapter: str | None, profile: Profile, http: EngineHttp
    ) -> list[KnownPrompt]:
        """If the engine or its plugin cannot use this prompt, log that and return nothing."""
        try:
            adapter = _adapter_in_field(hot, profile) or adapter
            salt = hot.body.get("cache_salt") or None
            variants = await _tokens_of(hot, adapter, profile, http)
            return [KnownPrompt(Prompt(tokens, adapter, salt)) for tokens in variants]
        except Refused as error:
            cause = str(error).partition("; ")[0]
        except KvbusError:
            raise
        except Exception as error:  # one engine's plugin, or its odd answer, must not stop the bridge
            cause = type_and_place(error)
        self._warn(f"{hot.where} is left out for {profile.instance} ({cause}); correct it, or give token ids")
        return []

    def _warn(self, text: str) -> None:
        if self._warned.allows(text, time.monotonic()):
            log.warning("%s", text)


def _adapter_of(asked: str | None, profile: Profile) -> tuple[bool, str | None]:
    """Whether the engine serves the request's `model`, and with which adapter. The router reads it likewise."""
    models = (profile.model, *profile.aliases)
    if asked is None or asked in models:
        return True, None
    model, _, adapter = asked.rpartition(":")
    return (True, adapter) if model in models else (asked in profile.adapters, asked)


def _adapter_in_field(hot: HotPrompt, profile: Profile) -> str | None:
    """Some engines' clients name the adapter in a field of its own, and not in `model`."""
    dialect = profile.engine.dialect
    if not dialect.adapter_field or (value := hot.body.get(dialect.adapter_field)) is None:
        return None
    try:
        return dialect.adapter(value)[0]
    except KvbusError as error:
        raise Refused(f"`{dialect.adapter_field}` {error}") from None


async def _tokens_of(
    hot: HotPrompt, adapter: str | None, profile: Profile, http: EngineHttp
) -> list[list[int]]:
    """The prompt's tokens, also with any that the engine may put before them."""
    dialect, body = profile.engine.dialect, hot.body
    if body.get("prompt") and isinstance(body["prompt"], list):
        return [body["prompt"]]
    model = next(iter(profile.aliases), profile.model)
    body = {**body, **(dialect.spell(body, model, adapter, profile.adapters) or {"model": model})}
    if not http.url:
        raise Refused("the worker has no `url` at which to tokenize it")
    if not (route := dialect.tokenize(body)):
        raise Refused("the engine has no route that tokenizes such a request")
    tokens = list(dialect.tokens(await http.post_json(*route)))
    start = list(dialect.tokens(await http.post_json(*more))) if (more := dialect.start_tokens(body)) else []
    return [tokens, start + tokens] if start else [tokens]
