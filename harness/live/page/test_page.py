"""The report's page in real Chromium, before real routers and simulated engines. Screenshots go beside the logs."""

import json
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from harness.browser import NARROW, PATIENCE_MS, WIDE, chromium, start_demo
from harness.client import fetch
from harness.processes import kvbus
from harness.waiting import until
from harness.waste import end_audit, start_audit
from kvbus.analytics.page.document import saved_page
from kvbus.analytics.report import CurvePoint, Report
from support.rig import MODEL
from support.router import Router
from support.serving import Server

MARKUP = "<img src=x onerror=window.ran=1></script><b>&amp;"
TOKEN = "sésame"

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens pages. None may ask another origin for anything, break its own policy, throw, or run a name."""
    faults, pages = [], []

    def open_page(url, viewport=WIDE, prepare=lambda page: None, **options):
        page = browser.new_page(viewport=viewport, **options)
        own = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.set_default_timeout(PATIENCE_MS)
        prepare(page)
        page.goto(url)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        assert page.evaluate("[window.ran ?? 0, document.images.length]") == [0, 0]
        page.close()
    assert not faults


@pytest.fixture
def look(tmp_path_factory):
    """Checks that nothing sticks out of a page, and saves its picture."""

    def check(page, name):
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        page.screenshot(path=tmp_path_factory.getbasetemp() / f"{name}.png", full_page=True)

    return check


@pytest.fixture
def fleet(processes):
    """Starts a router before one engine."""
    with ExitStack() as stack:

        def start(*flags, model=MODEL, name="gpu-1", env=None):
            engine = stack.enter_context(Server(model=model))
            config = processes.folder / "fleet.toml"
            config.write_text(
                f'[[worker]]\nengine = "vllm"\nurl = "{engine.url}"\nname = {json.dumps(name)}\n'
            )
            router = Router(processes, "--config", config, "--tenant-header", "X-Team", *flags, env=env)
            router.headers = {"X-Kvbus-Token": TOKEN.encode()}
            return router.wait_for(1)

        yield start


def chat(router, tenant, clock="09:00", turns=3, model=MODEL):
    messages = [{"role": "system", "content": f"{'House rules. ' * 20}It is {clock}."}]
    messages += [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}. " * 60} for n in range(turns)]
    reply = router.call(
        "POST", "/v1/chat/completions", {"model": model, "messages": messages}, **{"X-Team": tenant}
    )
    assert reply.status == 200, reply.raw


def hit_rate(page):
    return page.locator("#headlines .figure").first


def percent(report):
    return f"{report['cached_tokens'] / report['prompt_tokens']:.1%}"


@pytest.mark.parametrize("viewport", [WIDE, NARROW], ids=["wide", "narrow"])
def test_a_router_with_no_worker_says_what_each_part_waits_for(processes, visit, look, viewport, request):
    page = visit(f"{Router(processes).url}/ui", viewport)
    expect(page.locator("#workers")).to_contain_text("No worker is known yet")
    expect(page.locator(".empty:visible")).to_have_count(7)
    assert not any(word in page.inner_text("body") for word in ("NaN", "undefined", "null", "Infinity"))
    look(page, f"empty-{request.node.callspec.id}")


def test_the_page_follows_the_router_by_itself_and_says_when_it_is_gone(fleet, visit):
    router = fleet()
    page = visit(f"{router.url}/ui/")
    expect(page.locator("#workers")).to_contain_text("gpu-1")
    for clock, turns in (("09:00", 3), ("09:00", 5), ("09:01", 7)):
        chat(router, "red", clock, turns)
    chat(router, "blue")
    report = until(lambda: (found := router.get("/report").json)["requests"] == 4 and found)
    expect(hit_rate(page)).to_have_text(percent(report))
    expect(page.locator("#causes .remedy")).to_contain_text("prompt changed")
    expect(page.locator("#changes")).to_contain_text("System prompt")

    page.select_option("#scope", label="blue")
    expect(page.locator("#causes .remedy")).to_contain_text("Nothing to fix")
    chat(router, "green")
    expect(page.locator("#tenants tbody tr")).to_have_count(3)
    expect(page.locator("#curve-about")).to_contain_text("blue")

    router.process.stop()
    expect(page.locator("#problem")).to_contain_text("does not answer")
    expect(page.locator("#tenants tbody tr")).to_have_count(3)


def test_names_that_hold_markup_stay_text_live_and_in_a_file(fleet, visit, look, tmp_path):
    model, worker, tenant = (f"{kind}{MARKUP}{'x' * 60}" for kind in ("model", "worker", "tenant"))
    router = fleet(model=model, name=worker)
    for clock, turns in (("09:00", 3), ("09:01", 5)):
        chat(router, tenant, clock, turns, model)
    chat(router, "__proto__", model=model)
    until(lambda: router.get("/report").json["requests"] == 3)
    assert kvbus("report", router.url, "--html", tmp_path / "page.html").returncode == 0
    for url in (f"{router.url}/ui", (tmp_path / "page.html").as_uri()):
        page = visit(url, NARROW)
        expect(page.locator("#workers .name")).to_have_text([worker, model])
        expect(page.locator("#tenants .name")).to_have_text([tenant, "__proto__"])
        expect(page.locator("#changes .name")).to_have_text([tenant])
        page.select_option("#scope", label=tenant)
        expect(page.locator("#curve-about")).to_contain_text(tenant)
        expect(page.locator("#history .scatterlayer .trace")).to_have_count(2)
        look(page, "markup")


def test_the_page_asks_for_the_token_and_keeps_it_over_a_reload(fleet, visit, look):
    router = fleet(env={"KVBUS_ROUTER_TOKEN": TOKEN})
    chat(router, "red")
    page = visit(f"{router.url}/ui")
    for token, shown in (("wrong", "#wrong-token"), (TOKEN, "#tenants tbody")):
        page.fill("#token", token)
        look(page, "token")
        page.keyboard.press("Enter")
        expect(page.locator(shown)).to_be_visible()
    page.reload()
    expect(page.locator("#history .scatterlayer .trace")).to_have_count(2)
    expect(page.locator("#sign-in")).to_be_hidden()


def test_the_page_works_behind_a_path_prefix(fleet, visit):
    router = fleet()
    chat(router, "red")
    asked = []

    def proxy(route):
        asked.append(url := route.request.url)
        route.fulfill(response=route.fetch(url=url.replace("/kv/bus/", "/")))

    page = visit(f"{router.url}/kv/bus/ui", prepare=lambda page: page.route("**/kv/bus/**", proxy))
    expect(page.locator("#history .scatterlayer .trace")).to_have_count(2)
    assert {url.rpartition("/bus/")[2] for url in asked} == {"ui", "ui/plotly.min.js", "report"}
    page.unroute_all(behavior="ignoreErrors")


def test_a_replay_is_one_file_that_says_it_is_simulated(visit, look, tmp_path):
    flags = "--set", "traffic.requests=400", "--set", "seed=1", "--html", tmp_path / "page.html", "--json"
    report = json.loads(kvbus("report", *flags).stdout)
    page = visit((tmp_path / "page.html").as_uri(), color_scheme="dark")
    expect(page.locator("#status")).to_contain_text("Simulated")
    expect(hit_rate(page)).to_have_text(percent(report))
    expect(page.locator("#curve")).to_contain_text("Today")
    look(page, "replay-dark")


@pytest.mark.parametrize(("cause", "gain"), [("evicted", "+45.0"), ("elsewhere", "+5.0")])
def test_a_fleet_far_below_its_curve_is_shown_at_its_real_rate(visit, look, tmp_path, cause, gain):
    curve = [
        CurvePoint(
            scale=scale,
            capacity_tokens=int(scale * 1000),
            prompt_tokens=100,
            cached_tokens=hit,
            hit_rate=hit / 100,
        )
        for scale, hit in ((0.5, 70), (1, 90), (2, 95))
    ]
    report = Report(requests=1, prompt_tokens=100, cached_tokens=50, curve=curve)
    report.misses |= {"new_text": 4, cause: 46}
    (tmp_path / "page.html").write_text(saved_page(report))
    page = visit((tmp_path / "page.html").as_uri(), NARROW)
    expect(page.locator("#curve")).to_contain_text("Today 50.0%")
    expect(page.locator("#headlines .figure").last).to_contain_text(gain)
    look(page, f"below-the-curve-{cause}")


def test_the_demo_fills_every_part(processes, visit, look):
    url = start_demo(processes)

    def shows_faults():
        report = fetch(f"{url}/report").json
        causes = ("changed_prompt", "other_scope", "evicted", "lost")
        return report["requests"] > 600 and all(report["misses"][cause] for cause in causes)

    until(shows_faults, timeout=600, pause=1)
    for name, viewport in (("wide", WIDE), ("narrow", NARROW)):
        page = visit(f"{url}/ui", viewport)
        expect(page.locator("#workers tbody tr")).to_have_count(4)
        expect(page.locator("#tenants tbody tr")).to_have_count(4)
        for text in ("System prompt", "Tools"):
            expect(page.locator("#changes")).to_contain_text(text)
        expect(page.locator("#curve")).to_contain_text("Today")
        look(page, f"busy-{name}")


def test_an_audit_is_a_page_too(fleet, processes, visit, look, tmp_path):
    router = fleet(name=MARKUP)
    audit = start_audit(processes, router.bus, "--html", tmp_path / "page.html")
    chat(router, "red")
    until(lambda: router.workers()[MARKUP]["counters"].get("batches"))
    assert end_audit(audit)["computed_tokens"]
    page = visit((tmp_path / "page.html").as_uri())
    expect(page.locator("#audit-workers .name")).to_have_text([MARKUP, MODEL])
    expect(page.locator("#wastes")).to_contain_text("No token was computed again")
    look(page, "audit")
