import re
from typing import Annotated, Literal

import msgspec

from kvbus.plugin import KvbusError
from kvbus_sglang.releases import release_of

UNCHAINED = (
    "its block hashes are not chained, so equal pages collide wherever they sit; upgrade to 0.5.6 or later"
)
_HOST = re.compile(r"[\w.-]+|\[?(?:[0-9a-fA-F]*:){2,7}[0-9a-fA-F.]*\]?")  # a name, or an IPv4 or IPv6 address


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `[worker.options]`, which docs/sglang.md explains. None means that a value is not known."""

    version: str | None = None
    format: Literal["default", "dynamo"] | None = None
    sliding_window: bool | None = None
    recurrent: bool | None = None
    lora: bool | None = None
    hicache: bool | None = None
    multimodal: bool | None = None
    storage: bool | None = None
    flexkv: bool | None = None
    node_hosts: tuple[str, ...] | None = None
    bootstrap_host: str | None = None
    bootstrap_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None

    # Discovery sets these. A user has no need to.
    layout_unknown: bool | None = None  # neither the server nor the user has ruled out a window and state
    adapter_ids: dict[str, str] | None = None
    hides_adapter_loads: bool | None = None  # it can load an adapter again, and does not report the ids
    unknown_hit_rule: bool | None = None  # the cache is a third party's, or the model is a diffusion model
    elastic_ep: bool | None = None
    tap: bool | None = None  # the bridge reads the tap's own socket, and not SGLang's events

    # Only `kvbus hash` uses these.
    eagle: bool | None = None
    adapter_id: str | None = None
    extra_key: str | None = None

    def __post_init__(self) -> None:
        if self.older_than(6):
            raise KvbusError(f"SGLang {self.version} cannot be indexed: {UNCHAINED}")
        hosts = [("node_hosts", host) for host in self.node_hosts or ()]
        for key, host in (*hosts, ("bootstrap_host", self.bootstrap_host)):
            if host is not None and not _HOST.fullmatch(host):
                raise KvbusError(f"`{key}` has {host!r}; give a name or an address, with no scheme or port")

    def older_than(self, patch: int) -> bool | None:
        """Whether the release is before 0.5.`patch`; None if that is not known."""
        release = release_of(self.version)
        return None if release is None else release < (0, 5, patch)
