"""Turns the operator's hot prompts into token ids, with each engine's own tokenizer."""

import logging
from collections.abc import Sequence

from kvbus.base.tracebacks import type_and_place
from kvbus.bridge.logic.recognizer import KnownPrompt
from kvbus.bridge.logic.worker import Profile
from kvbus.bridge.prompt_file import HotPrompt
from kvbus.net.engine_http import EngineHttp, Refused
from kvbus.plugin import Prompt

log = logging.getLogger("kvbus")


class HotPrompts:
    """The engines that serve one model share its tokens, and so also the hashes that are computed from them."""

    def __init__(self, prompts: Sequence[HotPrompt]) -> None:
        self._prompts = prompts
        self._known: dict[tuple[str, str, int], list[KnownPrompt]] = {}  # by plugin, model and prompt

    async def for_engine(self, profile: Profile, http: EngineHttp) -> list[KnownPrompt]:
        """The prompts that this engine may be sent. If it cannot be reached, that is a KvbusError."""
        found: list[KnownPrompt] = []
        for number, hot in enumerate(self._prompts):
            serves, adapter = _adapter_of(hot.body.get("model"), profile)
            key = profile.engine.name, profile.model, number
            if serves and key not in self._known:
                tokens = await _tokens_of(hot, adapter, profile, http)
                prompts = [Prompt(each, adapter, hot.body.get("cache_salt") or None) for each in tokens]
                self._known.setdefault(key, [*map(KnownPrompt, prompts)])
            found += self._known[key] if serves else ()
        return found


def _adapter_of(asked: str | None, profile: Profile) -> tuple[bool, str | None]:
    """Whether the engine serves the request's `model`, and with which adapter. The router reads it likewise."""
    models = (profile.model, *profile.aliases)
    if asked is None or asked in models:
        return True, None
    model, _, adapter = asked.rpartition(":")
    return (True, adapter) if model in models else (asked in profile.adapters, asked)


async def _tokens_of(
    hot: HotPrompt, adapter: str | None, profile: Profile, http: EngineHttp
) -> list[list[int]]:
    """The prompt's tokens, also with any that the engine may put before them. A refusal is logged."""
    dialect, body = profile.engine.dialect, hot.body
    if isinstance(body.get("prompt"), list):
        return [body["prompt"]]
    try:
        model = next(iter(profile.aliases), profile.model)
        body = {**body, **(dialect.spell(body, model, adapter, profile.adapters) or {"model": model})}
        if not (http.url and (route := dialect.tokenize(body))):
            raise Refused("the engine has no `url`, or no way to tokenize")
        tokens = list(dialect.tokens(await http.post_json(*route)))
        start = (
            list(dialect.tokens(await http.post_json(*more))) if (more := dialect.start_tokens(body)) else []
        )
        return [tokens, start + tokens] if start else [tokens]
    except Refused as error:
        cause = str(error).partition("; ")[0]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = type_and_place(error)
    log.warning("%s is left out for %s (%s); correct it, or give token ids", hot.where, profile.model, cause)
    return []
