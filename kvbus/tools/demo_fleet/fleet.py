"""Runs the demo's engines, router and agents on one event loop, and restarts an engine now and then."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from random import Random

import aiohttp

from kvbus.base.errors import KvbusError
from kvbus.plugin.registry import installed
from kvbus.router import service
from kvbus.sim.model import SimulatedModel
from kvbus.sim.publisher import EventPublisher
from kvbus.sim.server import EngineServer
from kvbus.sim.spec import EngineSpec
from kvbus.tools.demo_fleet.agents import TEAMS, Team, conversation

TENANT_HEADER = "X-Team"

_MODEL = "simulated-agent"
_ENGINES = 4
_CACHE = EngineSpec(block_size=32, blocks=1280)  # a little too small for the agents
_FIRST_RESTART_SECONDS = 25.0
_RESTART_EVERY_SECONDS = 120.0
_DOWN_SECONDS = 4.0
_POLL_SECONDS = 0.1


class _Engine:
    """A simulated engine that can be stopped, and started again on the same ports with an empty cache."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._running = AsyncExitStack()
        self._server: EngineServer | None = None

    async def start(self) -> str:
        """Return its URL."""
        last = self._server
        self._server = EngineServer(
            self._kind,
            SimulatedModel(name=_MODEL, engine=_CACHE, answer_tokens=40),
            port=int(last.url.rpartition(":")[2]) if last else 0,
            publishers=[EventPublisher(each.events, each.replay) for each in last.publishers] if last else (),
        )
        await self._running.enter_async_context(self._server.running())
        return self._server.url

    async def stop(self) -> None:
        await self._running.aclose()


async def run(
    configure: Callable[[list[str]], service.RouterConfig], on_ready: Callable[[str], None]
) -> None:
    """Run until cancelled, or until SIGTERM ends the router.

    `configure` makes the router's config from its ENGINE=URL arguments, and `on_ready` is given its URL.
    """
    kind = _engine_to_imitate()
    engines = [_Engine(kind) for _ in range(_ENGINES)]
    async with AsyncExitStack() as stack:
        arguments = []
        for number, engine in enumerate(engines, 1):
            stack.push_async_callback(engine.stop)
            arguments.append(f"{kind}={await engine.start()},name=gpu-{number}")
        config = configure(arguments)
        # They are stopped in the opposite order, so that the router has no request to wait for.
        tasks = [
            asyncio.create_task(work) for work in (service.run(config), _drive(config, engines, on_ready))
        ]
        for task in tasks:
            stack.push_async_callback(_stop, task)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _engine_to_imitate() -> str:
    for name, engine in installed().added.items():
        if engine.imitation:
            return name
    raise KvbusError(
        "no installed plugin can imitate its engine. "
        "In a kvbus checkout, install one that can: pip install './plugins/NAME[bridge]'"
    )


async def _stop(task: asyncio.Task[None]) -> None:
    """Raises what the task has failed with, if anything."""
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def _drive(
    config: service.RouterConfig, engines: Sequence[_Engine], on_ready: Callable[[str], None]
) -> None:
    host, port = config.address
    url = f"http://{host}:{port}"
    token = config.routing.server.credentials.token.decode()
    headers = {"X-Kvbus-Token": token} if token else {}
    async with aiohttp.ClientSession(url, headers=headers) as session, asyncio.TaskGroup() as tasks:
        while not await _are_all_live(session):
            await asyncio.sleep(_POLL_SECONDS)
        on_ready(url)
        for team in TEAMS:
            for number in range(team.agents):
                tasks.create_task(_be_agent(session, team, Random(f"{team.name} {number}")))
        await asyncio.sleep(_FIRST_RESTART_SECONDS)
        while True:
            await engines[-1].stop()
            await asyncio.sleep(_DOWN_SECONDS)
            await engines[-1].start()
            await asyncio.sleep(_RESTART_EVERY_SECONDS)


async def _are_all_live(session: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get("/workers", raise_for_status=True) as response:
            workers = await response.json()
        return sum(worker["state"] == "live" for worker in workers.values()) == _ENGINES
    return False


async def _be_agent(session: aiohttp.ClientSession, team: Team, random: Random) -> None:
    while True:
        for request in conversation(team, random):
            await asyncio.sleep(random.expovariate(1 / team.pause_seconds))
            body = request | {"model": _MODEL}
            with suppress(aiohttp.ClientError, TimeoutError):  # a restart cuts some answers off
                async with session.post(
                    "/v1/chat/completions", json=body, headers={TENANT_HEADER: team.name}
                ) as answer:
                    await answer.read()
