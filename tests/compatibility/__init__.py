"""Programs that were written to each release's docs, run on today's code. If one fails, change the code."""

from pathlib import Path

RELEASES = Path(__file__).with_name("releases")
