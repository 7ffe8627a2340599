"""`kvbus report` on routers, saved reports, traces and replays, and the routes of the page."""

import gzip
import json
import re
from urllib.error import HTTPError

import msgspec
import pytest
from typer.testing import CliRunner

from harness.client import complete, fetch
from harness.ports import free_ports
from harness.waiting import until
from kvbus import KvbusError
from kvbus.analytics.page.document import chart_library
from kvbus.analytics.report import PromptChange, Report, Totals
from kvbus.cli import app
from support.rig import MODEL
from support.router import Router
from support.serving import Server

TOKEN = "sesame"
MARKUP = "</script>[bold]<b>"


def report(*arguments, token=TOKEN):
    """What the command prints. It runs in this process, to save time."""
    words = ["report", *map(str, arguments)]
    return CliRunner().invoke(app, words, env={"KVBUS_ROUTER_TOKEN": token}, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def engine():
    with Server() as running:
        yield running


@pytest.fixture(scope="module")
def routers(shared_processes, engine):
    """Each has served two prompts. The first has a token, and the second an admin port."""
    flags = "--tenant-header", "X-Team"
    first = Router(shared_processes, f"vllm={engine.url}", *flags, env={"KVBUS_ROUTER_TOKEN": TOKEN})
    second = Router(shared_processes, *flags, "--admin-port", admin_port := free_ports(1), bus=first.bus)
    first.headers = {"X-Kvbus-Token": TOKEN}
    second.port = admin_port
    second.client_url, second.url = second.url, f"http://127.0.0.1:{admin_port}"
    usages = []
    for router, url in ((first.wait_for(1), first.url), (second.wait_for(1), second.client_url)):
        for turns in (9, 12):
            body = {"model": MODEL, "prompt": "Some words. " * turns}
            usages.append(complete(url, body, router.headers | {"X-Team": MARKUP}))
        until(lambda router=router: router.get("/report").json["requests"] == 2)
    return first, second, usages


def test_routers_add_up_to_the_engines_own_figures_and_none_counts_twice(routers, tmp_path):
    first, second, replies = routers
    prompt, cached = sum(each.prompt_tokens for each in replies), sum(each.cached_tokens for each in replies)
    (saved := tmp_path / "second.json").write_text(report(second.url, "--json"))
    found = json.loads(report(f"{first.url}/ui", f"localhost:{first.port}", saved, "--json"))
    assert (found["routers"], found["prompt_tokens"], found["cached_tokens"]) == (2, prompt, cached)

    summary = report(first.url, second.url, "--html", tmp_path / "page.html")
    assert f"Hit rate {cached / prompt:.1%}" in summary
    assert MARKUP in summary
    page = (tmp_path / "page.html").read_text()
    [data] = re.findall(r'<script id="data" type="application/json">(.*?)</script>', page)
    assert json.loads(data)["saved"]["tenants"][MARKUP]["prompt_tokens"] == prompt
    assert "plotly.js v" in page
    assert "<script src" not in page.replace(chart_library().decode(), "")


def test_a_router_that_gives_no_report_is_named_with_the_remedy(routers, engine):
    first, second, _ = routers
    for url, remedy in (
        (first.url, "put that in KVBUS_ROUTER_TOKEN"),
        (second.client_url, "--admin-port"),
        (engine.url, "--admin-port"),
        (f"http://127.0.0.1:{free_ports(1)}", "check the URL"),
    ):
        with pytest.raises(KvbusError, match=f"{url}.*{remedy}"):
            report(second.url, url, token="wrong")


def test_the_page_needs_no_token_but_has_no_figures_and_is_on_the_operators_side(routers):
    first, second, _ = routers
    page = fetch(f"{first.url}/ui/")
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    assert MODEL not in page.raw
    with pytest.raises(HTTPError, match="401"):
        fetch(f"{first.url}/report")
    with pytest.raises(HTTPError, match="404"):
        fetch(f"{second.client_url}/ui")
    for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
        assert second.call("GET", "/ui", **headers).status == 403

    library = second.call("GET", "/ui/plotly.min.js", **{"Accept-Encoding": "gzip"})
    assert gzip.decompress(library.raw) == chart_library()
    assert second.call("GET", "/ui/plotly.min.js", **{"If-None-Match": library.headers["ETag"]}).status == 304


def test_a_trace_and_its_replay_have_reports(tmp_path):
    lines = [
        {"timestamp": 5000 * n, "input_length": 1024, "output_length": 1, "hash_ids": [0, n + 1]}
        for n in range(10)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (config := tmp_path / "run.toml").write_text(
        'trace = "trace.jsonl"\npolicies = ["round_robin"]\nworkers = 5\n'
    )
    found = json.loads(report(trace, "--json"))
    assert (found["prompt_tokens"], found["best_cached_tokens"]) == (10 * 1024, 9 * 512)
    assert json.loads(report(config, "--json"))["misses"]["elsewhere"] == 4 * 512
    assert "simulated" in (summary := report(trace, "--set", "workers=1"))
    assert "Hit rate 45.0%" in summary
    assert "Saturated engines get far less" in summary


def test_a_change_with_no_model_or_tenant_is_named_by_its_part_alone(tmp_path):
    change = PromptChange(model="", part="tools", offset=16, requests=1, tokens=6)
    (saved := tmp_path / "trace.json").write_bytes(
        msgspec.json.encode(Report(prompt_tokens=10, changes=[change]))
    )
    assert re.search(r"Tools +16 +1 +6", report(saved))


def test_a_saved_report_reads_as_users_save_it_and_its_names_cannot_move_the_cursor(tmp_path):
    totals = {"requests": 1, "prompt_tokens": 10, "cached_tokens": 4}
    text = msgspec.json.format(msgspec.json.encode(Report(**totals, tenants={"a\x1b[2J": Totals(**totals)})))
    (saved := tmp_path / "REPORT.JSON").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert "Hit rate 40.0%" in (summary := report(saved))
    assert r"a\x1b[2J" in summary


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("absent.json", "check the path"),
        ("absent.jsonl", "check the path"),
        ("other.json", "give what GET /report"),
        ("wrong.json", r"malformed \(Expected `int`"),
        ("no-period.json no-period.json", r"malformed .*period_seconds"),
        ("a.jsonl b.jsonl", "a folder that has several"),
        ("tcp://127.0.0.1:1", "give a bus with --bus"),
        ("other.json --set workers=2", "--set is for a replay"),
        ("other.json --bus tcp://127.0.0.1:1", "leave out the other sources"),
        ("--bus tcp://127.0.0.1:1 --seconds 0", "--seconds must be above 0"),
        ("other.json --seconds 5", "give --bus too"),
        ("other.json --html other.json", "give another name"),
        ("wrong.json --html other.json", "would overwrite"),
        ("other.json --html absent/page.html", "cannot be written"),
    ],
)
def test_bad_input_has_its_cause_and_remedy(arguments, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "wrong.json").write_text('{"misses": {}, "requests": "many"}')
    (tmp_path / "no-period.json").write_text('{"misses": {}, "period_seconds": 0}')
    with pytest.raises(KvbusError, match=remedy):
        report(*arguments.split())
