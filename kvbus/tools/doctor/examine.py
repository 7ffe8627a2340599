"""The order of an examination, of engines or of a bus."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from kvbus.base.terms import LIVE
from kvbus.bridge.config import InstanceConfig
from kvbus.bridge.fleet import at_address
from kvbus.consumer.index import connect
from kvbus.consumer.view import View
from kvbus.net import access, dns
from kvbus.net.addresses import without_login
from kvbus.net.engine_http import open_session
from kvbus.plugin import Body, Prompt
from kvbus.tools.doctor.engines import open_engine
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.probe import probe
from kvbus.tools.doctor.prompts import about_prompt
from kvbus.tools.doctor.requests import Server
from kvbus.tools.doctor.workers import about_model, about_worker
from kvbus.tools.recordings.verify import Pipeline

_STEP = 0.02


@dataclass(frozen=True, kw_only=True)
class Questions:
    model: str | None
    prompt: Prompt  # it may have no tokens
    request: Body | None
    probe: bool
    poll: bool
    wait: float


async def examine_engines(entries: Iterable[InstanceConfig], asked: Questions) -> list[Finding]:
    findings, configs = await _expand(entries)
    pipeline = Pipeline()
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        stack.callback(asyncio.create_task(_keep_settled(pipeline)).cancel)
        opened = await asyncio.gather(
            *(
                open_engine(each, session, pipeline, poll=asked.poll, wait=asked.wait)
                for each in configs.values()
            )
        )
        findings += [finding for some, _ in opened for finding in some]
        lines = [line for _, some in opened for line in some]
        for line in lines:
            stack.push_async_callback(line.close)
        if not asked.probe:
            await _until(lambda: all(line.heard for line in lines), asked.wait)
        pipeline.settle()
        servers = {}
        for name, status in pipeline.view.workers().items():
            config = configs[status.instance]
            servers[name] = Server(
                session, status, config.url or status.url, config.api_key, config.ca_file, config.dns_name
            )
        answers, probed = await _ask(pipeline.view, servers, asked)
        pipeline.settle()
        return [*findings, *(finding for line in lines for finding in line.findings(probed)), *answers]


async def examine_bus(address: str, keys: access.Access, secret: bytes, asked: Questions) -> list[Finding]:
    subject = without_login(address)
    api_key = access.secret_from_environment("KVBUS_API_KEY").decode(errors="replace").strip()
    async with connect(address, secret=secret, access=keys) as index, open_session() as session:

        def wrong_secret() -> bool:
            return any(status.state == "wrong_secret" for status in index.workers().values())

        await _until(lambda: index.ready or wrong_secret(), asked.wait)
        findings = []
        try:
            await index.wait_ready_async(0)
            findings.append(Finding("ok", subject, "bus", f"it answers, with {len(index.workers())} workers"))
        except TimeoutError as error:
            if not wrong_secret():
                fix = "check that the bridge's second port can be reached, or raise --wait"
                words = str(error).partition(": ")[2]
                return [Finding.from_words("fault", subject, "unreachable", words, fix)]
        if not index.workers():
            fix = "see the bridge's log, or give `kvbus doctor` its --config or ENGINE=URL"
            return [Finding("fault", subject, "no_workers", "no bridge publishes a worker here", fix)]

        servers = {name: Server(session, each, each.url, api_key) for name, each in index.workers().items()}
        answers, probed = await _ask(index, servers, asked)

        def counted() -> bool:  # counters come with the next heartbeat
            return all(
                each.counters.get("batches") for name, each in index.workers().items() if name in probed
            )

        await _until(counted, asked.wait)
        for name, status in sorted(index.workers().items()):
            findings += about_worker(name, status, probed=name in probed)
        return findings + answers


async def _ask(view: View, servers: Mapping[str, Server], asked: Questions) -> tuple[list[Finding], set[str]]:
    """Also gives the workers that served a probe."""
    findings = list(about_model("the model", asked.model, view.workers())) if asked.model else []
    if asked.prompt.tokens or asked.request:  # first, as a probe could evict its blocks
        findings += await about_prompt(view, servers, asked.model, asked.prompt, asked.request)
    live = [name for name, server in servers.items() if asked.probe and server.status.state == LIVE]
    probes = await asyncio.gather(*(probe(name, view, servers[name], asked.wait) for name in live))
    return findings + probes, {each.subject for each in probes if each.code != "cannot_probe"}


async def _expand(entries: Iterable[InstanceConfig]) -> tuple[list[Finding], dict[str, InstanceConfig]]:
    findings, configs = [], []
    for entry in entries:
        if not entry.dns_name:
            configs.append(entry)
        elif ips := await dns.resolve(entry.dns_name):
            configs += [at_address(entry, ip) for ip in ips]
        else:
            text = f"{entry.dns_name} has no address"
            findings.append(Finding("fault", entry.name, "unreachable", text, "check the name"))
    return findings, {config.name: config for config in configs}


async def _keep_settled(pipeline: Pipeline) -> None:
    while True:
        pipeline.settle(beat=False)
        await asyncio.sleep(_STEP)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(_STEP)
