"""What a plugin needs in order to measure a running engine's cache rules, for `Engine.measure`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


class LiveWorker(Protocol):
    """A running worker that `kvbus doctor --probe` sends prompts to.

    Attributes:
        block_size: The tokens between the positions at which it can resume.
        reasons: Why its answers are not exact, if they are not.
    """

    block_size: int
    reasons: tuple[str, ...]

    def new_tokens(self, count: int) -> list[int]:
        """Return `count` random token ids, which the engine has not cached."""

    async def serve(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Have the engine serve this prompt, and wait for its events.

        Returns:
            The cached tokens that kvbus predicted beforehand, and those that the engine reported.

        Raises:
            KvbusError: The engine refused the prompt, as it does one that is too long for the model.
        """


@dataclass(frozen=True)
class Measurement:
    """A rule that the engine was found to follow.

    Attributes:
        rule: What the engine does, in a sentence for the user.
        options: The plugin's options that tell kvbus of the rule, with the values to set.
        fix: What to do, if setting `options` is not all.
    """

    rule: str
    options: Mapping[str, Any] = field(default_factory=dict)
    fix: str = ""
