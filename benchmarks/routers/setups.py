"""How each router is started, and what its clients have to send for it to do its best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.routers.fleet import Engine
from harness import BUILD
from harness.engines.server import MODELS
from harness.engines.vllm import BLOCK_SIZE
from harness.processes import Processes
from harness.router import start_router, workers
from harness.traffic import MODEL

_LISTEN = "--host 127.0.0.1 --port 8090 --prometheus-host 127.0.0.1 --prometheus-port 8091"


@dataclass(frozen=True)
class Setup:
    """
    Attributes:
        start: Given the processes, the engines and the name of their weights. Returns once all are in use.
        names_chat: Clients name their chat in the header `X-Session-Id`.
    """

    start: Callable[[Processes, Sequence[Engine], str], None]
    names_chat: bool = False


def _kvbus(processes: Processes, engines: Sequence[Engine], _: str) -> None:
    start_router(processes, *(engine.argument for engine in engines), serving=len(engines))


def _peer(processes: Processes, name: str, flags: str, urls: Sequence[str]) -> None:
    program = BUILD / name / "bin" / name
    router = processes.launch(name, program, *f"{flags} {_LISTEN}".split(), "--worker-urls", *urls)
    router.wait_until(lambda: sum(each["is_healthy"] for each in workers()["workers"]) == len(urls))


def _vllm_router(policy: str, more: str = "") -> Callable[[Processes, Sequence[Engine], str], None]:
    def start(processes: Processes, engines: Sequence[Engine], _: str) -> None:
        flags = f"--policy {policy} {more}"
        if policy == "kv_aware":
            # vLLM 0.30 does not say where its events are.
            flags += f" --kv-event-model {MODEL} --kv-event-block-size {BLOCK_SIZE}"
            for engine in engines:
                flags += f" --kv-event-source {engine.url}=tcp://127.0.0.1:{engine.events_port}"
                flags += f" --kv-event-replay-source {engine.url}=tcp://127.0.0.1:{engine.replay_port}"
        _peer(processes, "vllm-router", flags, [engine.url for engine in engines])

    return start


def _smg_http(processes: Processes, engines: Sequence[Engine], _: str) -> None:
    flags = "launch --policy cache_aware --backend vllm --disable-tokenizer-autoload"
    _peer(processes, "smg", flags, [engine.url for engine in engines])


def _smg_grpc(processes: Processes, engines: Sequence[Engine], weights: str) -> None:
    flags = f"launch --policy cache_aware --model-path {MODELS / weights} --block-size {BLOCK_SIZE}"
    _peer(processes, "smg", flags, [f"grpc://{engine.grpc_address}" for engine in engines])


SETUPS = {
    "round-robin": Setup(_vllm_router("round_robin")),
    "vllm-router-kv": Setup(_vllm_router("kv_aware")),
    "vllm-router-kv-sessions": Setup(
        _vllm_router("kv_aware", "--kv-aware-session-affinity-ttl-secs 600"),
        names_chat=True,
    ),
    "vllm-router-cache": Setup(_vllm_router("cache_aware")),
    "smg-http": Setup(_smg_http),
    "smg-grpc": Setup(_smg_grpc),
    "kvbus": Setup(_kvbus),
}
