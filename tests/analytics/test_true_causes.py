"""The causes, against a simulation that knows the true one of each token."""

import json
import re
from itertools import cycle
from random import Random

import pytest

from kvbus.analytics.report import CAUSES
from support.known_fleet import KnownFleet

CHATS, TURNS = 84, 6
HABITS = ("plain", "timestamp", "shuffled tools", "cleared results", "thinking", "new salt", "plain")


def words(random, count):
    return " ".join(f"{random.randrange(10**5):05}" for _ in range(count))


def render(body):
    """As many templates do, it leaves out the thinking in all answers but the last."""
    system, *turns = (f"<{each['role']}>{each['content']}" for each in body["messages"])
    earlier = re.sub("<think>.*?</think>", "", "".join(turns[:-2]))
    return "".join((system, json.dumps(body["tools"]), earlier, *turns[-2:], "<assistant>")).encode()


def chat(fleet, habit, random):
    """Each step sends one turn."""
    rules = words(Random(random.randrange(3)), 30)
    tools = [{"name": name} for name in ("read", "write", "search", "run")]
    turns, earlier, salt = [], b"", None
    for turn in range(TURNS):
        turns.append({"role": "user", "content": words(random, random.randint(10, 40))})
        if habit == "shuffled tools":
            random.shuffle(tools)
        elif habit == "cleared results" and turn >= 3:
            turns[2 * turn - 4] = {"role": "user", "content": "(cleared)"}
        elif habit == "new salt" and turn % 2:
            salt = words(random, 1)
        system = f"It is {fleet.clock.now:.0f}. {rules}" if habit == "timestamp" else rules
        body = {"messages": [{"role": "system", "content": system}, *turns], "tools": list(tools)}
        yield body, render(body), salt, earlier
        earlier = render(body)
        thinking = f"<think>{words(random, 10)}</think>" if habit == "thinking" else ""
        turns.append({"role": "assistant", "content": thinking + words(random, 8)})


@pytest.mark.parametrize("needs_states", [False, True], ids=["full attention", "hybrid"])
def test_at_least_98_percent_of_missed_tokens_get_their_true_cause(needs_states):
    fleet, random = KnownFleet(workers=3, blocks=320, needs_states=needs_states), Random(3)
    ended = []

    def take_turn(steps):
        if not (step := next(steps, None)):
            ended.append(steps)
            return
        body, text, salt, earlier = step
        pause = random.expovariate(1 / 500)
        fleet.send(
            body,
            text,
            salt=salt,
            earlier=earlier,
            on_answer=lambda: fleet.clock.after(pause, take_turn, steps),
        )

    for number, habit in zip(range(CHATS), cycle(HABITS)):
        fleet.clock.at(number // 12 * 3000, take_turn, chat(fleet, habit, Random(100 + number)))
    for second in range(2, 24, 2):
        fleet.clock.at(second * 1000, fleet.restart_an_idle_worker)
    while len(ended) < CHATS:
        fleet.clock.step(float("inf"))
    print({cause: (fleet.right[cause], tokens) for cause, tokens in fleet.true.items()})
    print(f"{fleet.right.total() / fleet.true.total():.2%} of {fleet.true.total():,} missed tokens")
    assert set(CAUSES) - set(fleet.true) == ({"unknown"} if needs_states else {"unknown", "no_state"})
    assert fleet.right.total() >= 0.98 * fleet.true.total()
    assert all(fleet.right[cause] >= 0.8 * tokens for cause, tokens in fleet.true.items())
