import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from kvbus.tools.recordings.score import Score


def run(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Recordings, as JSON Lines, plain or gzipped.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each recording.")] = False,
) -> None:
    """Compare kvbus's answers with an engine's own, from recordings.

    Exits with 1 if any answer differs, and with 2 if a file cannot be read. If a plugin raises an
    exception, its place is printed on standard error.

    Example: kvbus verify plugins/*/tests/recordings/*.jsonl.gz
    """
    import logging

    from kvbus.tools.recordings.format import Recording
    from kvbus.tools.recordings.verify import verify

    status = 0
    for file in files:
        # The bridge's logic logs where a plugin raised an exception. Say which recording made it do so.
        logging.basicConfig(format=f"kvbus: {file.replace('%', '%%')}: %(message)s", force=True)
        try:
            score = verify(Recording.open(Path(file)))
        except KvbusError as error:
            print(f"kvbus: {error}", file=sys.stderr)
            status = 2
            continue
        print(_as_json(file, score) if as_json else _as_text(file, score), flush=True)
        status = max(status, score.exact < len(score.answers))
    raise Exit(int(status))


def _as_json(file: str, score: "Score") -> str:
    keys = ("exact", "over", "under", "answers", "against", "accuracy", "reasons")
    return json.dumps({"file": file, **{key: getattr(score, key) for key in keys}})


def _as_text(file: str, score: "Score") -> str:
    against = "" if score.against == "cached_tokens" else f" against {score.against}"
    why = f" ({'; '.join(score.reasons)})" if score.reasons else ""
    counts = f"{score.exact} exact, {score.over} over, {score.under} under" if score.answers else "no probes"
    return f"{file}: {counts}{against}; accuracy {score.accuracy}{why}"
