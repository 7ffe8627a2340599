"""Latency and reuse over time. Needs the extra `plot`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvbus.base.errors import KvbusError
from kvbus.replay.runner import PolicyResult
from kvbus.replay.spec import Spec
from kvbus.replay.table import title

_WINDOWS = 30


def check(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise KvbusError(f"{path}: is not the name of a picture; end it with .png, .svg or .pdf")


def draw(spec: Spec, results: Mapping[str, PolicyResult], path: Path) -> None:
    labels = ["Mean TTFT, ms", "Mean inter-token, ms", "Prefix reuse, %", *["Workers"] * bool(spec.scaler)]
    figure = Figure(figsize=(8, 2.1 * len(labels)), layout="constrained")
    axes = figure.subplots(len(labels), sharex=True)
    width_ms = max(result.records[-1]["sent_ms"] for result in results.values()) / _WINDOWS or 1
    for name, result in results.items():
        windows = defaultdict(list)
        for record in result.records:
            if record["ttft_ms"] is not None:
                windows[min(record["sent_ms"] // width_ms, _WINDOWS - 1)].append(record)
        minutes = [(window + 0.5) * width_ms / 60_000 for window in windows]
        figures = [_figures(records) for records in windows.values()]
        for place, panel in enumerate(axes[:3]):
            panel.plot(minutes, [row[place] for row in figures], ".-", label=name)
        if spec.scaler:
            sizes = [*result.fleet_sizes, (result.summary["duration_s"] * 1000, result.fleet_sizes[-1][1])]
            axes[3].step([ms / 60_000 for ms, _ in sizes], [count for _, count in sizes], where="post")
    for panel, label in zip(axes, labels, strict=True):
        panel.set(ylabel=label, ylim=(0, panel.get_ylim()[1] * 1.1))
        panel.grid(alpha=0.3)
    axes[0].legend(ncols=4, loc="lower right")
    axes[-1].set_xlabel("Simulated minutes")
    figure.suptitle(title(spec), parse_math=False)
    figure.savefig(path, dpi=100)


def _figures(records: list[dict[str, Any]]) -> tuple[float, float, float]:
    gaps = sum(record["output_tokens"] - 1 for record in records)
    gap_ms = sum((record["itl_ms"] or 0) * (record["output_tokens"] - 1) for record in records)
    reuse = sum(r["cached_tokens"] for r in records) / sum(r["prompt_tokens"] for r in records)
    return fmean(record["ttft_ms"] for record in records), gap_ms / gaps if gaps else math.nan, 100 * reuse
