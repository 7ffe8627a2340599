"""Runs the doctor's checks in order, either on engines directly or on a bus."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

from kvbus.base.terms import LIVE
from kvbus.base.text import key_from_environment
from kvbus.bridge.config import BridgeConfig, InstanceConfig
from kvbus.bridge.engines.discovery import http_of
from kvbus.bridge.fleet import fleet_discovery
from kvbus.consumer.index import connect
from kvbus.consumer.view import View
from kvbus.net import access
from kvbus.net.addresses import without_login
from kvbus.net.waiting import wait_until
from kvbus.plugin import Body, Prompt
from kvbus.tools.doctor.engines import open_engines
from kvbus.tools.doctor.findings import Finding
from kvbus.tools.doctor.hand_off import clients_to_probe, try_hand_offs
from kvbus.tools.doctor.probe import probe
from kvbus.tools.doctor.prompts import about_prompt
from kvbus.tools.doctor.requests import WorkerClient
from kvbus.tools.doctor.workers import about_model, about_worker
from kvbus.tools.pipeline import Pipeline
from kvbus.upstream.client import ApiKey, EngineClient
from kvbus.upstream.engine_http import EngineHttp, open_http_client

_SETTLE_INTERVAL = 0.02


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """What the user asked the doctor to check. The fields are the flags of `kvbus doctor`."""

    model: str | None
    prompt: Prompt  # it may have no tokens
    request: Body | None
    probe: bool
    poll: bool
    wait: float


async def examine_engines(bridge: BridgeConfig, options: DoctorOptions) -> list[Finding]:
    """Read each engine of a config as a bridge would, and report what a consumer would then see."""
    findings, configs = await _resolve(bridge)
    pipeline = Pipeline()
    async with AsyncExitStack() as stack:
        http = stack.enter_context(open_http_client())
        stack.callback(asyncio.create_task(_keep_settled(pipeline)).cancel)
        found, sources = await open_engines(
            configs.values(), http, pipeline, poll=options.poll, wait=options.wait
        )
        findings += found
        for source in sources:
            stack.push_async_callback(source.close)
        if not options.probe:
            await wait_until(lambda: all(source.has_messages for source in sources), options.wait)
        pipeline.settle()
        clients = {}
        for name, status in pipeline.view.workers().items():
            config = configs[status.instance]
            engine = EngineHttp(http_of(config, http).client, config.url or status.url or "")
            clients[name] = WorkerClient.of(name, status, engine)
        answers, probed = await _run_requested_checks(pipeline.view, clients, options)
        pipeline.settle()
        matched = {answer.subject for answer in answers if answer.code == "probe"}
        findings += [finding for source in sources for finding in source.findings(probed, matched)]
        return findings + answers


async def examine_bus(
    address: str, keys: access.Access, secret: bytes, options: DoctorOptions
) -> list[Finding]:
    """Connect to a bus as a consumer, and report on the workers that running bridges publish there."""
    subject = without_login(address)
    api_key = key_from_environment("KVBUS_API_KEY")
    async with AsyncExitStack() as stack:
        index = await stack.enter_async_context(connect(address, secret=secret, access=keys))
        engines = EngineClient(stack.enter_context(open_http_client()), ApiKey(api_key))

        def wrong_secret() -> bool:
            return any(status.state == "wrong_secret" for status in index.workers().values())

        await wait_until(lambda: index.ready or wrong_secret(), options.wait)
        findings = []
        try:
            await index.wait_ready_async(0)
            workers = len(index.workers())
            found = f"it answers, with {workers} worker{'' if workers == 1 else 's'}"
            findings.append(Finding("ok", subject, "bus", found))
        except TimeoutError as error:
            if not wrong_secret():
                fix = "check that the bridge's second port can be reached, or raise --wait"
                message = str(error).partition(": ")[2]
                return [Finding.from_message("fault", subject, "unreachable", message, fix)]
        if not index.workers():
            fix = "see the bridge's log, or give `kvbus doctor` its --config or ENGINE=URL"
            return [Finding("fault", subject, "no_workers", "no bridge publishes a worker here", fix)]

        clients = {
            name: WorkerClient.of(name, each, EngineHttp(engines, each.url or ""))
            for name, each in index.workers().items()
        }
        answers, probed = await _run_requested_checks(index, clients, options)

        def counters_arrived() -> bool:  # counters come with the next heartbeat
            return all(
                each.counters.get("batches") for name, each in index.workers().items() if name in probed
            )

        await wait_until(counters_arrived, options.wait)
        for name, status in sorted(index.workers().items()):
            findings += about_worker(name, status, probed=name in probed)
        return findings + answers


async def _run_requested_checks(
    view: View, clients: Mapping[str, WorkerClient], options: DoctorOptions
) -> tuple[list[Finding], set[str]]:
    """Check the model, the prompt and the probes. Return the findings, and the workers that were probed."""
    for name, client in clients.items():
        if described := view.follower.description(name):
            client.worker.release = described.release
    findings = list(about_model("the model", options.model, view.workers())) if options.model else []
    if options.prompt.tokens or options.request:  # first, as a probe could evict its blocks
        findings += await about_prompt(view, clients, options.model, options.prompt, options.request)
    live = {name: client for name, client in clients.items() if options.probe and client.status.state == LIVE}
    results = await asyncio.gather(
        *(probe(name, view, client, options.wait) for name, client in clients_to_probe(live).items())
    )
    probes = [finding for some in results for finding in some]
    probed = {each.subject for each in probes if each.code != "cannot_probe"}
    return findings + probes + await try_hand_offs(live), probed


async def _resolve(config: BridgeConfig) -> tuple[list[Finding], dict[str, InstanceConfig]]:
    """The engines that a bridge would follow now, by name, and a fault for each entry that has none."""
    discovery = fleet_discovery(config)
    await discovery.refresh()
    findings = [
        Finding.from_message("fault", name, "unreachable", problem, "check the config")
        for name, problem in discovery.problems().items()
    ]
    return findings, {instance.name: instance for instance in discovery.wanted()}


async def _keep_settled(pipeline: Pipeline) -> None:
    while True:
        pipeline.settle(heartbeats=False)
        await asyncio.sleep(_SETTLE_INTERVAL)
