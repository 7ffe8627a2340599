"""Each round strikes one process, lifts the fault, and times the healing. The load then pauses, and every
consumer must come to equal each engine that it calls `exact`, and to claim no more than any other."""

import itertools
import shutil
import signal
import statistics
import sys
import time
from collections import defaultdict
from random import Random

from harness import BUILD
from harness.nats import cluster_commands
from harness.ports import free_endpoint, free_ports
from harness.processes import KVBUS, Processes, toml, unwind_on_sigterm
from harness.waiting import until
from support.rig import MODEL

HOLD = 7.0  # seconds that a fault lasts, past every timeout
ACTOR = [sys.executable, "-m", "harness.chaos.actors"]
FOLDER = BUILD / "chaos"


class Member:
    """A program that can be started again after it is killed."""

    def __init__(self, processes, name, *command):
        self._launch = lambda: processes.launch(name, *command, answers=True)
        self.start()

    def start(self):
        self.process = self._launch()

    def ask(self, command):
        return self.process.ask(command)


def start_fleet(processes):
    """Three engines, the last with no replay; a bridge for the first and one for the others; two consumers."""
    fleet = defaultdict(list)

    def add(kind, *command):
        fleet[kind].append(Member(processes, kind, *command))

    ports = [free_ports() for _ in range(3)]
    for command in cluster_commands(ports):
        add("nats", *command)
    bus, workers = ",".join(f"nats://127.0.0.1:{port}" for port in ports), []
    for number in range(3):
        sockets = {"events": free_endpoint(), "replay": free_endpoint()}
        add("engine", *ACTOR, "engine", *sockets.values())
        sockets["replay"] = sockets["replay"] if number < 2 else None
        workers.append({"name": str(number), "engine": "vllm", "model": MODEL, **sockets})
    for number, share in enumerate((workers[:1], workers[1:])):
        (path := FOLDER / f"{number}.toml").write_text(toml({"bus": bus, "checkpoint": str(FOLDER)}, share))
        add("bridge", *KVBUS, "bridge", "--config", path)
        add("consumer", *ACTOR, "consumer", bus)
    return fleet


def all_live(fleet):
    time.sleep(0.02)  # asking takes the processes' time too
    return all(len(consumer.ask("live")[0]) == 3 for consumer in fleet["consumer"])


def check(fleet):
    """Gives the accuracies seen."""
    truths = [engine.ask("pause") for engine in fleet["engine"]]

    def agrees(consumer):
        live, answers = consumer.ask("answers")
        for name, truth in enumerate(truths):
            found = [answer.get(str(name), 0) for answer in answers]
            if not (found == truth if live.get(str(name)) == "exact" else all(map(int.__le__, found, truth))):
                return None
        return len(live) == 3 and live

    seen = [
        until(lambda c=consumer: agrees(c), "a consumer to agree with the engines")
        for consumer in fleet["consumer"]
    ]
    for engine in fleet["engine"]:
        engine.ask("work")
    return seen[0]


def main(minutes):
    rng = Random(1)
    healed = defaultdict(list)
    memory = []
    exact = []
    with Processes(FOLDER) as processes:
        fleet = start_fleet(processes)
        until(lambda: all_live(fleet), "the fleet to start")
        survivors = [
            fleet["bridge"][0],
            fleet["consumer"][0],
        ]  # frozen but never killed, to show their memory
        deadline = time.monotonic() + 60 * minutes
        for kind, fault in itertools.cycle(itertools.product(list(fleet), ("kill -9", "SIGSTOP"))):
            if time.monotonic() > deadline:
                break
            victim = rng.choice([m for m in fleet[kind] if fault == "SIGSTOP" or m not in survivors])
            victim.process.stop() if fault == "kill -9" else victim.process.send_signal(signal.SIGSTOP)
            time.sleep(HOLD)
            if kind in ("engine", "bridge"):
                assert not any(len(c.ask("live")[0]) == 3 for c in fleet["consumer"]), (
                    f"{fault} went unnoticed"
                )
            victim.start() if fault == "kill -9" else victim.process.send_signal(signal.SIGCONT)
            lifted = time.monotonic()
            until(lambda: all_live(fleet), f"healing after {fault} of a {kind}")
            accuracies = check(fleet)
            healed[kind, fault].append(time.monotonic() - lifted)
            exact += [accuracies[name] == "exact" for name in "01"]
            memory.append([member.process.resident_bytes() / 1e6 for member in survivors])

    print("fault                 rounds   seconds to heal: median, worst")
    for (kind, fault), times in healed.items():
        print(f"{fault:8} {kind:12} {len(times):6}   {statistics.median(times):.2f}, {max(times):.2f}")
    print(f"workers with replay were exact in {sum(exact)} of {len(exact)} checks; none over-claimed")
    for name, sizes in zip(("bridge", "consumer"), zip(*memory, strict=True), strict=True):
        third = max(len(sizes) // 3, 1)
        early, late = max(sizes[:third]), max(sizes[-third:])
        print(f"{name}: {early:.1f} MB at most in the first third, {late:.1f} MB in the last")
        assert late < 1.1 * early, f"the {name}'s memory grows"


unwind_on_sigterm()
shutil.rmtree(FOLDER, ignore_errors=True)  # it has the checkpoints of the last run
main(float(sys.argv[1]))
for log in FOLDER.glob("*.log"):
    assert "Traceback" not in log.read_text(), f"see {log}"
