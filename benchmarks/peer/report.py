"""The table of ratios, and the lines below it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median


@dataclass
class Report:
    trace: Path | None
    rounds: int
    rows: dict[tuple[str, str], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def add(self, work: str, unit: str, theirs: float, ours: float) -> None:
        """One round's cost to each side, where less is better."""
        self.rows[work, unit].append((theirs, ours))

    def note(self, line: str) -> None:
        self.notes.append(line)

    def show(self) -> None:
        print("| work | cost in | Dynamo | kvbus | ratio | lowest to highest |")
        print("|---|---|--:|--:|--:|--:|")
        for (work, unit), rounds in self.rows.items():
            theirs, ours = (_figure(median(side)) for side in zip(*rounds, strict=True))
            ratios = sorted(a / b for a, b in rounds)
            spread = f"{_figure(ratios[0])} to {_figure(ratios[-1])}" if len(ratios) > 1 else "one run"
            print(f"| {work} | {unit} | {theirs} | {ours} | {_figure(median(ratios))}x | {spread} |")
        print("", *self.notes, sep="\n")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 2 else 2}f}"
