"""The servers that `make live-sglang` starts, and the traffic that each is sent."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Configuration:
    """One run of the server.

    Attributes:
        model: A folder that `harness.engines.models` writes.
        flags: SGLang's flags, beyond those that every run has.
        about: What the run shows, for its recording.
        requests: How many requests are compared. They are sent one at a time.
        accuracy: What the worker must say. With "at_most", predictions may be too high.
        adapters: Whether to use an adapter from the start. With one rank, another is loaded twice at run time.
        socket: Whether the tap can open its own socket. If not, it reports in SGLang's events.

    The others are arguments of `Sglang`.
    """

    model: str
    flags: str
    about: str
    requests: int = 100
    accuracy: str = "exact"
    adapters: bool = False
    socket: bool = True
    ranks: int = 1
    tap: bool = True
    fork: bool = True
    overlap: bool = False
    events: dict[str, str] = field(default_factory=dict)

    @property
    def multimodal(self):
        return "--enable-multimodal" in self.flags

    @property
    def serves_snapshots(self):
        return self.tap and self.socket

    @property
    def can_be_recorded(self):
        """A recording has one worker, the tokens of /tokenize, and nothing that discovery finds later."""
        return self.ranks == 1 and not self.adapters and not self.multimodal


def hicache(policy, layout="layer_first"):
    return (
        "--enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct --max-total-tokens 1024 "
        f"--hicache-write-policy {policy} --hicache-mem-layout {layout} "
    )


PAGED = "--page-size 16 "
LORA = (
    "--enable-lora --max-lora-rank 8 --lora-target-modules q_proj k_proj v_proj --lora-backend torch_native "
)
WINDOW = "--swa-full-tokens-ratio 0.3 --chunked-prefill-size 128 "
TIERED_WINDOW = "--swa-full-tokens-ratio 0.6 --chunked-prefill-size 128 "
NO_BUFFER = "--mamba-radix-cache-strategy no_buffer --max-mamba-cache-size 40 --chunked-prefill-size 64 "
EXTRA_BUFFER = (
    "--mamba-radix-cache-strategy extra_buffer --max-mamba-cache-size 40 --mamba-track-interval 64 "
)
STATE_LAYOUT = "page_first_direct"  # the host pool for recurrent state has no `layer_first`

CONFIGURATIONS = {
    "smol": Configuration(
        "smol", "--dtype bfloat16", "SmolLM2-135M with its real weights", requests=25, fork=False
    ),
    "page1": Configuration("llama", "", "Full attention, pages of 1", requests=150, tap=False),
    "two-ranks": Configuration(
        "llama",
        PAGED,
        "Two ranks, the dynamo format and a topic",
        requests=60,
        ranks=2,
        fork=False,
        events={"format": "dynamo", "topic": "kv"},
    ),
    "adapters": Configuration("llama", PAGED + LORA, "An adapter that is loaded again", adapters=True),
    "window-only": Configuration("mistral", "", "A window in every layer", requests=40),
    "hicache": Configuration("llama", PAGED + hicache("write_through"), "HiCache, writing through"),
    "hicache-write-back": Configuration("llama", PAGED + hicache("write_back"), "HiCache, writing back"),
    "hicache-selective": Configuration(
        "llama", hicache("write_through_selective"), "HiCache, writing through selectively, pages of 1"
    ),
    "together": Configuration(
        "llama",
        PAGED + LORA + hicache("write_through"),
        "Two ranks, adapters and HiCache together",
        requests=40,
        adapters=True,
        ranks=2,
        fork=False,
    ),
    "window-no-tap": Configuration("gemma3", WINDOW, "A window with no tap", accuracy="at_most", tap=False),
    "window-page1": Configuration("gemma3", WINDOW, "A window, pages of 1"),
    "window-paged": Configuration("gemma3", WINDOW + PAGED, "A window, pages of 16"),
    "window-no-socket": Configuration(
        "gemma3", WINDOW, "A window, reported in SGLang's events", socket=False
    ),
    "multimodal": Configuration(
        "gemma3-vision", WINDOW + PAGED + "--enable-multimodal", "Chats with two start tokens", requests=40
    ),
    "window-hicache-page1": Configuration(
        "gemma3",
        TIERED_WINDOW + hicache("write_through"),
        "A window, HiCache writing through, pages of 1",
        200,
    ),
    "window-hicache-paged": Configuration(
        "gemma3",
        TIERED_WINDOW + PAGED + hicache("write_back"),
        "A window, HiCache writing back, pages of 16",
        200,
    ),
    "window-hicache-overlap": Configuration(
        "gemma3",
        TIERED_WINDOW + PAGED + hicache("write_through_selective"),
        "A window, HiCache writing through selectively, the overlap scheduler",
        overlap=True,
    ),
    # With no --max-mamba-cache-size, only the scheduler's report shows that the model has recurrent state.
    "state-no-tap": Configuration(
        "qwen3-next",
        "--mamba-radix-cache-strategy no_buffer --mamba-full-memory-ratio 0.001",
        "Recurrent state with no tap",
        40,
        accuracy="at_most",
        tap=False,
    ),
    # SGLang allows `no_buffer` only with pages of 1.
    "state-no-buffer": Configuration("qwen3-next", NO_BUFFER, "Recurrent state, no_buffer, pages of 1", 200),
    "state-no-socket": Configuration(
        "qwen3-next", NO_BUFFER, "Recurrent state, reported in SGLang's events", socket=False
    ),
    "state-buffer-page1": Configuration(
        "qwen3-next", EXTRA_BUFFER, "Recurrent state, extra_buffer, pages of 1", 200
    ),
    "state-buffer-paged": Configuration(
        "qwen3-next", EXTRA_BUFFER + PAGED, "Recurrent state, extra_buffer, pages of 16", 200
    ),
    "state-overlap": Configuration(
        "qwen3-next",
        EXTRA_BUFFER + PAGED,
        "Recurrent state, extra_buffer, the overlap scheduler",
        overlap=True,
    ),
    "state-lazy": Configuration(
        "qwen3-next",
        EXTRA_BUFFER.replace("extra_buffer", "extra_buffer_lazy") + PAGED,
        "Recurrent state, extra_buffer_lazy, the overlap scheduler",
        overlap=True,
    ),
    "state-hicache-page1": Configuration(
        "qwen3-next",
        NO_BUFFER + hicache("write_back", STATE_LAYOUT),
        "Recurrent state, no_buffer, HiCache writing back, pages of 1",
        200,
    ),
    "state-hicache-paged": Configuration(
        "qwen3-next",
        EXTRA_BUFFER + PAGED + hicache("write_through", STATE_LAYOUT),
        "Recurrent state, extra_buffer, HiCache writing through, pages of 16",
        200,
    ),
    "state-hicache-overlap": Configuration(
        "qwen3-next",
        EXTRA_BUFFER + hicache("write_through_selective", STATE_LAYOUT),
        "Recurrent state, extra_buffer, HiCache writing through selectively, the overlap scheduler",
        overlap=True,
    ),
}
