"""`kvbus demo --fleet`. `make live-page` lets it run until it has shown all its faults."""

import re
import signal

from harness.client import fetch
from harness.waiting import until


def test_the_demo_prints_its_page_has_traffic_and_stops_cleanly(processes):
    demo = processes.start("demo", "--fleet")
    page, url = demo.wait_until(lambda: re.search(r"(http://\S+)/ui", demo.log)).group(0, 1)
    assert "Cache report" in fetch(page).raw
    until(lambda: fetch(f"{url}/report").json["cached_tokens"])
    demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0
    assert demo.log.endswith("Press Ctrl-C to stop.\n")
