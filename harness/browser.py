"""Real Chromium, driven by Playwright. As a program, it takes the README's picture of `kvbus demo --fleet`."""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

from harness import BUILD
from harness.client import fetch
from harness.processes import Processes
from harness.waiting import until

WIDE = {"width": 1280, "height": 900}
NARROW = {"width": 390, "height": 844}
PATIENCE_MS = 120_000  # on a busy machine, the chart library alone can take half a minute to compile
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_PICTURE_REQUESTS = 900  # by then, the demo has shown all its faults


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Chromium is not on PATH; `make live-page` installs it"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET) as browser,
    ):
        yield browser


def start_demo(processes: Processes) -> str:
    """Return the root URL of the demo's router."""
    demo = processes.start("demo", "--fleet")
    return demo.wait_until(lambda: re.search(r"(http://\S+)/ui", demo.log))[1]


def _save_picture(page: Page, path: str) -> None:
    """The page down to its causes and its curve."""
    page.wait_for_selector("#curve .scatterlayer path")
    last = page.locator("section:has(#causes)").bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDE["width"], "height": last["y"] + last["height"] + 15}
    page.screenshot(path=path, full_page=True, clip=clip)


def main(path: str) -> None:
    with Processes(BUILD / "picture") as processes, chromium() as browser:
        url = start_demo(processes)
        until(lambda: fetch(f"{url}/report").json["requests"] > _PICTURE_REQUESTS, timeout=600, pause=1)
        page = browser.new_page(viewport=WIDE)
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{url}/ui")
        _save_picture(page, path)


if __name__ == "__main__":
    main(sys.argv[1])
