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
    """The keys of `[worker.options]`. None means that a value is not known.

    Attributes:
        version: The release, such as "0.5.22". Without it, events that are arrays are taken to be from before
            0.5.18, and maps from the newest release. A release after 1.0.1 is an `estimate` until 32 reported
            hits agree, or this is "1.0.1".
        format: The format in `--kv-events-config`.
        sliding_window: Whether the model has a separate pool of window KV.
        recurrent: Whether the model has Mamba or other recurrent state.
        lora: Whether adapters are on.
        hicache: Whether HiCache is on.
        multimodal: Whether to look for media in each store, so that the accuracy can mention it.
        storage: Whether the engine loads prefixes from a storage backend or an external cache. With no URL,
            HiCache is taken to have one.
        flexkv: Whether the engine loads prefixes from FlexKV.
        node_hosts: Each node's host, in the order of `--node-rank`. It is not discovered.
        bootstrap_host: The host at which decode workers reach this prefill worker, if it is not the URL's.
        bootstrap_port: The port at which they do.
        layout_unknown: Set by discovery if neither the server nor the user has ruled out a window and
            recurrent state.
        adapter_ids: Set by discovery to the id of each adapter's present load.
        hides_adapter_loads: Set by discovery if the server can load an adapter again, and does not report the
            ids.
        unknown_hit_rule: Set by discovery for a third party's cache, or a diffusion model.
        elastic_ep: Set by discovery for `--elastic-ep-backend`.
        tap: Set by discovery if the bridge reads the tap's own socket, and not SGLang's events.
        eagle: Whether the engine uses EAGLE, for `kvbus hash` only.
        adapter_id: The engine's 32-digit id of the adapter, for `kvbus hash` only.
        extra_key: The request's `extra_key`, for `kvbus hash` only.
    """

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

    layout_unknown: bool | None = None
    adapter_ids: dict[str, str] | None = None
    hides_adapter_loads: bool | None = None
    unknown_hit_rule: bool | None = None
    elastic_ep: bool | None = None
    tap: bool | None = None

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
