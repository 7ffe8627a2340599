"""The doctor's findings, and their text form."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec

from kvbus.base.printing import printable

Level: TypeAlias = Literal["ok", "warning", "fault"]


class Finding(msgspec.Struct, frozen=True):
    """One result of a check. Its fields are the keys that `kvbus doctor --json` prints."""

    level: Level
    subject: str  # a worker, an engine or a bus
    code: str  # docs/reference/findings.md lists them
    text: str
    fix: str = ""

    @classmethod
    def from_message(cls, level: Level, subject: str, code: str, message: object, fix: str = "") -> "Finding":
        """Split an error or a plugin's reason, "cause; remedy". `fix` is used if it has no remedy."""
        cause, _, remedy = str(message).partition("; ")
        return cls(level, subject, code, cause, remedy or fix)


def render(findings: Iterable[Finding]) -> str:
    by_subject: dict[str, list[str]] = {}
    levels = []
    for finding in findings:
        levels.append(finding.level)
        lines = by_subject.setdefault(finding.subject, [finding.subject])
        lines.append(f"  {finding.level:8} {finding.code}: {finding.text}")
        if finding.fix:
            lines.append(f"  {'':8} fix: {finding.fix}")
    total = f"faults: {levels.count('fault')}, warnings: {levels.count('warning')}"
    return "\n".join([*(printable(line) for lines in by_subject.values() for line in lines), total])
