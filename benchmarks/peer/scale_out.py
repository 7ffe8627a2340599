"""Three bridges, each with a model of its own, and four consumers, on a three-node NATS cluster."""

from contextlib import ExitStack

from benchmarks import load
from benchmarks.peer import services, systems
from benchmarks.peer.report import Report
from benchmarks.peer.systems import LOGS, Engines
from harness.nats import cluster_commands
from harness.processes import Process
from harness.waiting import until

MODELS = ("a", "b", "c")
FRAMES = 4000


def measure(report: Report) -> None:
    work = load.build(report.trace, services.WORKERS)
    blocks = sum(len(frame.stored) for frame in work.frames[:FRAMES]) * load.CHUNK // load.BLOCK
    ports = [systems.new_port() for _ in MODELS]
    with ExitStack() as stack:
        nodes, bridges, fleets, consumers = [], [], [], []
        for number, command in enumerate(cluster_commands(ports)):
            nodes.append(stack.enter_context(Process(command, LOGS / f"nats-{number}.log")))
        for number, model in enumerate(MODELS):  # each consumer is on another node than its model's bridge
            fleets.append(engines := stack.enter_context(Engines(services.WORKERS)))
            here, there = (f"nats://127.0.0.1:{ports[n]}" for n in (number, number - 1))
            bridges.append(stack.enter_context(systems.start_bridge(here, engines, model, model)))
            consumers.append(stack.enter_context(systems.start_consumer(there, model)))
            engines.wait_for_subscribers()
        consumers.append(takes_all := stack.enter_context(systems.start_consumer(there)))

        def catch_up() -> None:
            for model, engines, consumer in zip(MODELS, fleets, consumers, strict=False):
                prompt = engines.mark(range(services.WORKERS))
                for each in (consumer, takes_all):
                    until(
                        lambda e=each, p=prompt, m=model: len(e.ask("match", p, m)) == services.WORKERS,
                        pause=0.002,
                    )

        for consumer in consumers:
            consumer.ask("connect")
        catch_up()
        roles = {"a bridge": bridges, "a NATS node": nodes, "a consumer of one model": consumers[:3]}
        roles["a consumer of all three"] = [takes_all]
        before = {
            process: (process.cpu_seconds(), process.received_bytes())
            for role in roles.values()
            for process in role
        }
        for number, (worker, payload) in enumerate(services.frames_of(work)[:FRAMES], 1):
            for engines in fleets:
                engines.send(worker, payload)
            if number % services.IN_FLIGHT == 0:
                catch_up()
        for name, role in roles.items():
            cpu = sum(process.cpu_seconds() - before[process][0] for process in role) / len(role) / blocks
            received = (
                sum(process.received_bytes() - before[process][1] for process in role) / len(role) / blocks
            )
            report.note(
                f"On NATS, {name}: {cpu * 1e9:.0f} CPU ns and {received:.1f} bytes in, a block of one model."
            )
