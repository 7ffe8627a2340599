"""The load that a running SGLang server reports. It does not say whether it has released its memory."""

from kvbus.plugin import EngineLoad, Http


async def read(http: Http) -> dict[int, EngineLoad]:
    answer = await http.json("/v1/loads") or {"loads": []}
    return {
        rank.get("dp_rank") or 0: EngineLoad(
            running=rank.get("num_running_reqs", 0),
            waiting=rank.get("num_waiting_reqs", 0),
            kv_used=min(max(rank.get("token_usage", 0.0), 0.0), 1.0),
            capacity_tokens=rank.get("max_total_num_tokens") or None,
        )
        for rank in answer["loads"]
    }
