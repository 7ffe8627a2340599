"""Formats the policies' results side by side, as text."""

from collections.abc import Mapping
from typing import Any

from kvbus.analytics.report import CAUSES
from kvbus.replay.spec import Spec

_ROWS = [
    ("Prefix reuse", "{reuse:.1%}"),
    ("  as the index predicted", "{predicted_reuse:.1%}"),
    ("TTFT mean / median / p99, ms", "{ttft_mean_ms:,.0f} / {ttft_median_ms:,.0f} / {ttft_p99_ms:,.0f}"),
    ("Inter-token, ms", "{itl_mean_ms:,.2f} / {itl_median_ms:,.2f} / {itl_p99_ms:,.1f}"),
    ("End to end, ms", "{e2e_mean_ms:,.0f} / {e2e_median_ms:,.0f} / {e2e_p99_ms:,.0f}"),
    ("Requests a second", "{requests_per_s:,.2f}"),
    ("Output tokens a second", "{output_tokens_per_s:,.0f}"),
    ("Goodput, requests a second", "{goodput_per_s:,.2f} ({within_sla:.1%})"),
    ("Load, busiest over mean", "{load_imbalance:.2f}"),
    ("GPU hours", "{gpu_hours:,.2f}"),
    ("Most workers", "{peak_workers}"),
    ("Completed", "{completed:,} of {requests:,}"),
]
_IF_ANY = {
    "unfinished": "Unfinished at the time limit",
    "too_long": "Too long for a worker's cache",
    "refused": "Refused by a full queue",
    "failed": "Failed after restarts",
    "preemptions": "Preemptions",
    "restarts": "Restarts",
}


def render(spec: Spec, summaries: Mapping[str, Mapping[str, Any]]) -> str:
    columns = list(summaries.values())
    forms = _ROWS + [
        (label, f"{{{key}:,}}") for key, label in _IF_ANY.items() if any(c[key] for c in columns)
    ]
    rows = [["", *summaries], *([label, *(_cell(form, c) for c in columns)] for label, form in forms)]
    missed = [sum(column["misses"].values()) for column in columns]
    rows.append(["Missed tokens", *(f"{tokens:,}" for tokens in missed)])
    for cause in CAUSES:
        counts = [column["misses"][cause] for column in columns]
        if any(counts):
            shares = (count / max(tokens, 1) for count, tokens in zip(counts, missed, strict=True))
            rows.append([f"  {cause}", *(f"{share:.1%}" for share in shares)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows]
    sla = spec.sla
    limits = f"TTFT within {sla.ttft_ms:g} ms, mean inter-token latency within {sla.itl_ms:g} ms"
    if sla.e2e_ms:
        limits += f", end to end within {sla.e2e_ms:g} ms"
    pooled = f"One pooled cache of the same size would reuse {columns[0]['pooled_reuse']:.1%}."
    notes = [pooled, f"Goodput: {limits}."]
    if any(c["completed"] < c["requests"] for c in columns):
        notes.append(
            "Some requests did not complete, so the latencies, which leave them out, may be too low."
        )
    return "\n".join([title(spec), "", *lines, "", *notes])


def title(spec: Spec) -> str:
    fleet = " + ".join(f"{sum(map(len, engines))} {role}" for role, engines in spec.pools.items())
    source = spec.trace.name if spec.trace else "built-in workload"
    return f"Simulated: {source}, {fleet} workers, seed {spec.seed}"


def _cell(form: str, figures: Mapping[str, Any]) -> str:
    try:
        return form.format_map(figures)
    except TypeError:  # the figure is None: no request got that far
        return "-"
