"""Starts vLLM with the kvbus plugin on its path, and with no flag for events."""

from collections.abc import Sequence

from harness import BUILD
from harness.engines.server import Server
from harness.engines.vllm import CPU_VARIABLES, ENVIRONMENT, serve_arguments
from harness.network import Host
from harness.processes import Processes, Variables

TAP = BUILD / "vllm-tap"
_NO_MODEL_PATH = (TAP, BUILD / "vllm-0.36", BUILD / "vllm-no-model", BUILD.parent)


class TappedVllm(Server):
    """vLLM 0.30 on a CPU or, with `no_model`, vLLM 0.36 with a stand-in for its executor."""

    def __init__(
        self,
        processes: Processes,
        model: str,
        *,
        blocks: int,
        no_model: bool = False,
        host: Host | None = None,
        flags: Sequence[str] = (),
        variables: Variables | None = None,
    ) -> None:
        module = "harness.engines.vllm_no_model" if no_model else "vllm.entrypoints.cli.main"
        program = [*(host.prefix if host else []), ENVIRONMENT / "bin/python", "-m", module]
        path = ":".join(map(str, _NO_MODEL_PATH if no_model else [TAP]))
        super().__init__(
            processes,
            [*program, *serve_arguments(model, blocks=blocks), *flags],
            {**CPU_VARIABLES, "PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", **(variables or {})},
            address=host.address if host else "127.0.0.1",
            number=0,
            replay_ports=[],
        )
