import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from kvbus.base.errors import KvbusError

if TYPE_CHECKING:
    from kvbus.tools.recordings.score import Score

_NO_PROBES = "nothing was compared, as it has no probes; add `probe` lines with the engine's answers"


def run(
    files: Annotated[
        list[str], Argument(metavar="FILE...", help="Recordings, as JSON Lines, plain or gzipped.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each recording.")] = False,
    labels: Annotated[
        bool,
        Option("--labels", help="Allow the differences that the worker's accuracy allows at that moment."),
    ] = False,
) -> None:
    """Compare kvbus's answers with an engine's own, from recordings.

    Exits with 1 if any answer differs, and with 2 if a file cannot be read or has no probes. If a plugin raises an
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
        if not score.answers:
            print(f"kvbus: {file}: {_NO_PROBES}", file=sys.stderr)
            status = 2
        status = max(status, bool(score.mislabelled) or (not labels and score.exact < len(score.answers)))
    raise Exit(int(status))


def _as_json(file: str, score: "Score") -> str:
    keys = ("exact", "over", "under", "answers", "against", "accuracy", "reasons", "mislabelled")
    return json.dumps({"file": file, **{key: getattr(score, key) for key in keys}})


def _as_text(file: str, score: "Score") -> str:
    against = "" if score.against == "cached_tokens" else f" against {score.against}"
    why = f" ({'; '.join(score.reasons)})" if score.reasons else ""
    counts = f"{score.exact} exact, {score.over} over, {score.under} under" if score.answers else "no probes"
    wrong = (
        f"; {len(score.mislabelled)} mislabelled, first {score.mislabelled[0]}" if score.mislabelled else ""
    )
    return f"{file}: {counts}{against}; accuracy {score.accuracy}{why}{wrong}"
