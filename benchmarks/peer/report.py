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

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        ratios = {
            w: median(a / b for a, b in rounds) for (w, _), rounds in self.rows.items() if "64 w" not in w
        }
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        labels = [work.replace("`", "").removesuffix(", 8 workers") for work in ratios]
        colours = ["#2b7bba" if ratio >= 1 else "#c8553d" for ratio in ratios.values()]
        bars = axes.barh(labels, [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        axes.bar_label(bars, [f"{_figure(ratio)}x" for ratio in ratios.values()], padding=3)
        axes.set(xscale="log", xlim=(0.2, 2 * max(ratios.values())), xlabel="Dynamo's cost over kvbus's")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, dpi=100)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 2 else 2}f}"
