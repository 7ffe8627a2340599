"""Today's public surface holds all of each release's."""

import pytest

from compatibility import served, surface
from compatibility.folders import read


@pytest.mark.parametrize(
    ("part", "today"),
    [("library", surface.of_library), ("options", surface.of_options), ("commands", surface.of_commands)],
    ids=["library", "options", "commands"],
)
def test_names_parameters_and_defaults_are_kept(release, part, today):
    assert surface.breaks(read(release / f"surface/{part}.json"), today()) == []


def test_routes_and_metrics_are_kept(release, processes, tmp_path):
    assert surface.breaks(read(release / "surface/served.json"), served.of_servers(processes, tmp_path)) == []


A, B = ["a", "positional_or_keyword", "required"], ["b", "positional_or_keyword", "1"]


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ([A, B, ["c", "keyword_only", "None"]], []),
        ([[*A[:2], "0"], B], []),
        ([A], ["b is gone"]),
        ([A, ["c", A[1], "None"], B], ["b has moved"]),
        ([A, [*B[:2], "2"]], ["the default of b was 1, and is 2"]),
        ([A, ["b", "keyword_only", "1"]], ["b was positional_or_keyword, and is keyword_only"]),
        ([A, B, ["c", "keyword_only", "required"]], ["c is new and required"]),
    ],
)
def test_the_comparison_allows_only_changes_that_keep_old_calls_working(today, expected):
    assert surface.breaks({"f": [A, B]}, {"f": today}) == [f"f: {problem}" for problem in expected]
