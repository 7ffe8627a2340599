"""Reads a few gauges out of an engine's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families


def read_gauges(metrics: str, *names: str) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yield the name, labels and value of each sample that has one of these `names` in the text `metrics`.

    Only their lines are parsed, as an engine's page has hundreds of others.

    Raises:
        ValueError: One of those lines is malformed.
    """
    lines = [line for line in metrics.splitlines() if line.startswith(names)]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name in names:
                yield sample.name, sample.labels, sample.value
