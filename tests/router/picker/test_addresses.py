"""The addresses by which a gateway knows the workers."""

import asyncio
from types import SimpleNamespace

from harness.waiting import until_async
from kvbus.net import dns
from kvbus.router.picker.addresses import Subset, parse_endpoint
from kvbus.router.picker.directory import Directory


def test_ipv6_addresses_match_however_they_are_written():
    endpoint = parse_endpoint("[fd00:0::A]:8000")
    assert str(endpoint) == "[fd00::a]:8000"
    entries = "fd00::a", "[fd00::a]", " [fd00:0:0::a]:8000", "[fd00::a]:8001", "name:8000"
    assert [endpoint in Subset([entry]) for entry in entries] == [True, True, True, False, False]


def test_a_name_is_followed_as_its_addresses_change(monkeypatch, caplog):
    answers, asked = {"engine": ["10.0.0.1", "10.0.0.2"], "unknown": []}, []

    async def resolve(host):
        asked.append(host)
        return answers[host]

    async def check():
        urls = "https://engine", "http://unknown:1", "http://10.0.0.9:1/prefix"
        workers = {url: SimpleNamespace(url=url) for url in urls}
        directory, named = Directory(SimpleNamespace(models={}, workers=workers)), workers[urls[0]]
        await directory.catch_up()
        assert list(map(directory.endpoint, workers.values())) == [("10.0.0.1", 443), None, None]
        assert directory.endpoint(named, Subset(["10.0.0.2"])) == ("10.0.0.2", 443)
        answers["engine"] = None  # DNS is down
        asked.clear()
        await until_async(lambda: "engine" in asked)
        assert directory.endpoint(named) == ("10.0.0.1", 443)
        answers["engine"] = ["10.0.0.3"]
        await until_async(lambda: directory.endpoint(named) == ("10.0.0.3", 443))
        directory.close()

    monkeypatch.setattr(dns, "resolve", resolve)
    monkeypatch.setattr(dns, "INTERVAL", 0.001)
    asyncio.run(check())
    assert caplog.text.count("gets no requests") == 2
