"""Made-up agents. Most teams have one habit that costs real fleets their cache hits. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from random import Random
from typing import Any

Request = dict[str, Any]

_WORDS = ("the", "test", "file", "build", "error", "line", "value", "call", "returns", "fails", "in")
_TOOLS = ("read_file", "edit_file", "run_tests", "search")


@dataclass(frozen=True, kw_only=True)
class Team:
    """A tenant. Each `chance` is that of a turn.

    Attributes:
        pause_seconds: The mean time between an answer and the agent's next request.
    """

    name: str
    agents: int
    pause_seconds: float
    chance_of_new_timestamp: float = 0.0  # in the system prompt
    chance_of_reordered_tools: float = 0.0
    chance_of_new_salt: float = 0.0


TEAMS = (
    Team(name="coding", agents=7, pause_seconds=1.0),
    Team(name="support", agents=3, pause_seconds=1.5, chance_of_new_timestamp=0.5),
    Team(
        name="research", agents=3, pause_seconds=1.5, chance_of_reordered_tools=0.2, chance_of_new_salt=0.04
    ),
    Team(name="review", agents=8, pause_seconds=8.0),  # its prompts are evicted while it pauses
)


def conversation(team: Team, random: Random) -> Iterator[Request]:
    """The requests of one task, each of which adds to the last. The simulated engine has a token for each byte."""
    instructions = f"You work for the {team.name} team. {_text(Random(team.name), 2000)}"
    tools = [_tool(name) for name in _TOOLS]
    now = datetime(2026, 1, 1) + timedelta(seconds=random.randrange(10**7))
    history = [{"role": "user", "content": _text(random, 1500)}]
    scope: Request = {}
    for _ in range(random.randint(10, 22)):
        clock = f" It is {now}." if team.chance_of_new_timestamp else ""
        system = {"role": "system", "content": instructions + clock}
        yield {"messages": [system, *history], "tools": tools, "stream": True, **scope}
        history.append({"role": "assistant", "content": _text(random, 120)})
        history.append({"role": "user", "content": _text(random, random.randint(200, 900))})
        if random.random() < team.chance_of_new_timestamp:
            now += timedelta(minutes=1)
        if random.random() < team.chance_of_reordered_tools:
            tools = random.sample(tools, len(tools))
        if random.random() < team.chance_of_new_salt:
            scope = {"cache_salt": random.randbytes(8).hex()}


def _tool(name: str) -> Request:
    function = {"name": name, "description": _text(Random(name), 250), "parameters": {"type": "object"}}
    return {"type": "function", "function": function}


def _text(random: Random, length: int) -> str:
    return " ".join(random.choices(_WORDS, k=length // 2))[:length]
