"""LiteLLM's router, with kvbus choosing among its deployments: python examples/litellm_router.py BUS

It holds a few chats with the workers on the bus, and prints a line of JSON for each turn.
"""

import asyncio
import json
import sys
import weakref
from typing import Any

import litellm
from litellm.integrations.custom_logger import CustomLogger

import kvbus

_PROMPT_FIELDS = ("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs", "cache_salt", "stream")
_LONGEST_CALL = 600  # seconds; LiteLLM reports no end for a call that is cancelled


class KvAware(CustomLogger):
    """Narrows LiteLLM's healthy deployments to the one that kvbus chooses. Put it in `litellm.callbacks`."""

    def __init__(self, router: kvbus.Router) -> None:
        super().__init__()
        self._router = router
        self._leases: dict[kvbus.Lease, tuple[str, str]] = {}  # the trace id and the deployment of each

    async def async_filter_deployments(
        self, model: str, healthy_deployments: list[Any], messages: Any, request_kwargs: Any = None, **_: Any
    ) -> list[Any]:
        if not (messages and healthy_deployments and request_kwargs):
            return healthy_deployments
        by_url = {each["litellm_params"].get("api_base") or "": each for each in healthy_deployments}
        given = request_kwargs | (request_kwargs.get("extra_body") or {})
        served_name = healthy_deployments[0]["litellm_params"]["model"].partition("/")[2]
        turns = [turn if isinstance(turn, dict) else turn.model_dump(exclude_none=True) for turn in messages]
        body = {"model": served_name, "messages": turns} | {k: given[k] for k in _PROMPT_FIELDS if k in given}
        try:
            lease = await self._router.lease("/v1/chat/completions", body, among=by_url)
        except kvbus.Refused:
            return healthy_deployments  # LiteLLM then chooses as it would without kvbus
        chosen = next(
            each for url, each in by_url.items() if url.rstrip("/").removesuffix("/v1") == lease.url
        )
        self._leases[lease] = request_kwargs.get("litellm_trace_id"), chosen["model_info"]["id"]
        asyncio.get_running_loop().call_later(_LONGEST_CALL, self._give_up_on, weakref.ref(lease))
        return [chosen]

    async def async_pre_call_deployment_hook(self, kwargs: Any, call_type: Any) -> Any:
        """Add the headers that select a data-parallel rank. The filter above cannot change a call."""
        lease = self._lease_of(kwargs, kwargs.get("model_info"))
        return lease and kwargs | {"extra_headers": {**lease.headers, **(kwargs.get("extra_headers") or {})}}

    async def async_log_success_event(
        self, kwargs: Any, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        self._end(kwargs, 200)

    async def async_log_failure_event(
        self, kwargs: Any, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        self._end(kwargs, getattr(kwargs.get("exception"), "status_code", None))

    @property
    def calls_in_flight(self) -> int:
        return len(self._leases)

    def _lease_of(self, call: Any, deployment: Any) -> kvbus.Lease | None:
        wanted = call.get("litellm_trace_id"), (deployment or {}).get("id")
        return next((lease for lease, known_by in self._leases.items() if known_by == wanted), None)

    def _end(self, call: Any, status: int | None) -> None:
        if lease := self._lease_of(call, call["litellm_params"].get("model_info")):
            del self._leases[lease]
            if status:
                lease.responded(status)
            lease.end()

    def _give_up_on(self, reference: weakref.ref[kvbus.Lease]) -> None:
        if (lease := reference()) and self._leases.pop(lease, None):
            lease.end()


async def chat(llm: litellm.Router, number: int) -> None:
    messages: list[Any] = [
        {"role": "system", "content": f"This is chat {number}. " + "Answer in a few words. " * 20}
    ]
    for turn in range(3):
        messages.append({"role": "user", "content": f"Name another river than the {turn} before."})
        reply = await llm.acompletion(
            "chat", messages, max_tokens=8, extra_body={"cache_salt": f"tenant {number}"}
        )
        messages.append(reply.choices[0].message)
        cached = getattr(reply.usage.prompt_tokens_details, "cached_tokens", 0)
        print(
            json.dumps(
                {
                    "chat": number,
                    "turn": turn,
                    "deployment": reply._hidden_params["model_id"],  # noqa: SLF001 (as LiteLLM documents it)
                    "cached": cached,
                }
            )
        )


async def main(bus: str) -> None:
    async with kvbus.Router(bus) as router:
        await router.index.wait_ready_async(timeout=30)
        deployments = {
            worker.url: {
                "model_name": "chat",
                "model_info": {"id": worker.instance},
                "litellm_params": {
                    "model": f"hosted_vllm/{worker.aliases[0]}",
                    "api_base": f"{worker.url}/v1",
                },
            }
            for worker in router.index.workers().values()
        }
        litellm.callbacks = [chooser := KvAware(router)]
        llm = litellm.Router(model_list=list(deployments.values()))
        await asyncio.gather(*(chat(llm, number) for number in range(6)))
        async with asyncio.timeout(30):
            while chooser.calls_in_flight:  # LiteLLM reports the end of a call a moment later
                await asyncio.sleep(0.01)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
