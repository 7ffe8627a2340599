"""Starts vLLM with the kvbus plugin on its path, and with no flag for events."""

from collections.abc import Sequence

from harness import BUILD
from harness.client import fetch
from harness.engines.server import Server
from harness.engines.vllm import CPU_VARIABLES, ENVIRONMENT, serve_arguments
from harness.network import Host
from harness.processes import Processes, Variables
from harness.tap import TapClient
from harness.waiting import until

_TAP = BUILD / "vllm-tap"
_NO_MODEL_PATH = (_TAP, BUILD / "vllm-0.36", BUILD / "vllm-no-model", BUILD.parent)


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
        path = ":".join(map(str, _NO_MODEL_PATH if no_model else [_TAP]))
        super().__init__(
            processes,
            [*program, *serve_arguments(model, blocks=blocks), *flags],
            {**CPU_VARIABLES, "PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", **(variables or {})},
            address=host.address if host else "127.0.0.1",
            number=0,
            replay_ports=[],
        )
        self._readers: list[TapClient] = []
        self._unread_batches = 0  # those that the router had applied when `follow` was called

    def follow(self) -> None:
        """Start counting batches, for `wait_for_router`. The engine must be idle, and the router up to date."""
        for reader in self._readers:
            reader.close()
        self._readers = [TapClient(rank) for rank in fetch(f"{self.url}/kvbus/tap").json["ranks"]]
        self.batches = [frames for reader in self._readers for frames in reader.snapshot()]
        # The router's snapshot is of the same cache, but it may have come in other parts.
        self._unread_batches = self._applied() - len(self.batches)

    def read_events(self) -> None:
        for reader in self._readers:
            self.batches += reader.new_messages()

    def wait_for_router(self) -> None:
        self.read_events()
        wanted = self._unread_batches + len(self.batches)
        until(lambda: self._applied() >= wanted, f"the router to apply the events of {self.name}", 60)
