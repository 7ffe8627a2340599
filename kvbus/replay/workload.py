"""The built-in workload: chats of several turns, from tenants who each have their own cache salt."""

from itertools import count
from random import Random

from kvbus.replay.trace import TraceLine

CHUNK_TOKENS = 256
_CHATS_PER_SECOND = 1.5
_SYSTEM_PROMPTS = 6
_TENANTS = 4


def conversations(requests: int, seed: int) -> list[TraceLine]:
    random, ids = Random(seed), count()
    systems = [[next(ids) for _ in range(random.randint(2, 16))] for _ in range(_SYSTEM_PROMPTS)]
    lines: list[TraceLine] = []
    start_ms = 0.0
    while len(lines) < requests:
        start_ms += random.expovariate(_CHATS_PER_SECOND) * 1000
        history: list[int | str] = list(random.choice(systems))
        at_ms, salt = start_ms, f"tenant-{random.randrange(_TENANTS)}"
        length = len(history) * CHUNK_TOKENS + int(random.expovariate(1 / 6000))  # some bring a document
        for _ in range(min(1 + int(random.expovariate(1 / 4)), requests - len(lines))):
            length += 1 + int(random.expovariate(1 / 400))
            output = 1 + int(random.expovariate(1 / 250))
            history = history + [next(ids) for _ in range(length // CHUNK_TOKENS - len(history))]
            lines.append(TraceLine(round(at_ms), length, output, history, CHUNK_TOKENS, salt=salt))
            length += output
            at_ms += output * 20 + random.expovariate(1 / 15_000)  # reading the answer, and typing
    return lines
