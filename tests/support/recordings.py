"""The plugins' recordings of real engines, and kvbus's answers to their probes."""

from pathlib import Path

from msgspec.structs import replace

from kvbus.tools.recordings.format import Recording
from kvbus.tools.recordings.verify import verify

_PLUGINS = Path(__file__).parents[2] / "plugins"


def recordings(pattern):
    """The paths, by name, of those that match a pattern under plugins/."""
    paths = sorted(_PLUGINS.glob(f"{pattern}.jsonl.gz"))
    return {path.name.removesuffix(".jsonl.gz"): path for path in paths}


def score_of(path, **header):
    """`header` replaces those fields of the recording's own."""
    return verify(Recording(path, replace(Recording.open(path).header, **header)))
