"""Gets a report from routers or from a saved file, or an audit's findings from the bus."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvbus.analytics.audit.auditor import Auditor
from kvbus.analytics.audit.findings import Findings
from kvbus.analytics.report import Report
from kvbus.base.errors import KvbusError
from kvbus.base.hashing import canonical_hash
from kvbus.base.printing import printable
from kvbus.base.text import decode_text, read_text
from kvbus.consumer.follower import Follower
from kvbus.consumer.index import Index
from kvbus.consumer.ingest import BusIngest
from kvbus.net.access import Access
from kvbus.net.addresses import http_url, without_login

Shape = TypeVar("Shape")

_ROUTER_TIMEOUT = 30.0  # seconds, as is the next
_BUS_TIMEOUT = 10.0
_LARGEST_REPORT = 256 << 20  # bytes
_OPERATORS_PORT = "give the router's --admin-port if it has one, or a picker's --metrics-port"


def router_url(given: str) -> str:
    """The root URL of a router that is given by that, by HOST:PORT, or by the address of its report or its page."""
    try:
        url = http_url(given if "://" in given else f"http://{given}")
    except ValueError:
        raise KvbusError(
            f"{without_login(given)!r} is not a router's URL; write it like http://localhost:8090, "
            "or give a bus with --bus"
        ) from None
    return re.sub(r"(?<!/)(/report|/ui)?/*([?#].*)?$", "", url, count=1)


async def from_routers(urls: Sequence[str], token: str) -> list[Report]:
    """One router that does not answer is an error, because a sum without it would look whole."""
    headers = {"X-Kvbus-Token": token} if token else {}
    timeout = aiohttp.ClientTimeout(total=_ROUTER_TIMEOUT)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        return await asyncio.gather(*(_from_router(session, url) for url in urls))


async def _from_router(session: aiohttp.ClientSession, url: str) -> Report:
    where = without_login(url)
    try:
        # A redirect would take the token to another server.
        async with session.get(f"{url}/report", allow_redirects=False) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise KvbusError(
            f"{where} does not answer ({cause}); check the URL, and that the router runs"
        ) from None
    if response.status == 401:
        raise KvbusError(f"{where} wants its token; put that in KVBUS_ROUTER_TOKEN")
    if response.status == 403:
        raise KvbusError(
            f"{where} refuses this caller; {_OPERATORS_PORT}, or set KVBUS_ROUTER_TOKEN on both sides"
        )
    if response.status != 200:
        raise KvbusError(f"{where}/report has the status {response.status}; {_OPERATORS_PORT}")
    fields = _object_in(decode_text(body, where))
    if "misses" not in fields:
        raise KvbusError(f"{where}/report is not a kvbus report; {_OPERATORS_PORT}")
    return _converted(fields, Report, where)


def from_saved_file(path: Path) -> Report | Findings:
    """Read what GET /report or `kvbus report --json` gave."""
    fields = _object_in(read_text(path, largest=_LARGEST_REPORT))
    if fields.get("source") == "bus":
        return _converted(fields, Findings, str(path))
    if "misses" not in fields:
        raise KvbusError(
            f"{path}: is not a whole report; give what GET /report or `kvbus report --json` gave, "
            "or end a trace's name with .jsonl"
        )
    return _converted(fields, Report, str(path))


def _object_in(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _converted(fields: dict[str, Any], shape: type[Shape], where: str) -> Shape:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        cause = printable(str(error))
        raise KvbusError(
            f"{where}: the report is malformed ({cause}); read it with the kvbus that made it"
        ) from None


async def from_buses(
    addresses: Sequence[str],
    access: Access,
    *,
    secret: bytes,
    seconds: float | None,
    on_start: Callable[[int], None],
) -> Findings:
    """Audit the buses for so many seconds, or until cancelled. `on_start` is given the number of workers."""
    follower = Follower(canonical_hash(secret), time.monotonic, Random())
    auditor = Auditor(time.monotonic)
    follower.watcher = auditor
    async with Index(BusIngest(list(addresses), access, follower)) as index:
        try:
            await index.wait_ready_async(_BUS_TIMEOUT)
            on_start(len(index.workers()))
            await asyncio.sleep(seconds or float("inf"))
        except TimeoutError as error:
            raise KvbusError(str(error)) from None
        except asyncio.CancelledError:
            pass  # a signal is the usual end of an audit
    return auditor.findings()  # the index's thread, which fed it, has ended
