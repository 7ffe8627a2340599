"""The plugin's options, and the file of adapters and salts that they may name."""

import tomllib
from functools import lru_cache
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from kvbus.plugin import KvbusError, read_text

HashAlgo: TypeAlias = Literal["v1_block_key", "v2_sha256", "v2_sha256_64"]
SaltRule: TypeAlias = Literal["stdhash", "sha256", "blake3"]

LARGEST_FILE = 1 << 20
MOST_LISTED = 4096

_Text = Annotated[str, Meta(min_length=1)]
_Adapters = Annotated[dict[_Text, Annotated[int, Meta(ge=0, le=2**63 - 1)]], Meta(max_length=MOST_LISTED)]
_Salts = Annotated[tuple[_Text, ...], Meta(max_length=MOST_LISTED)]


class ScopeList(msgspec.Struct, frozen=True):
    """The content of a `scopes_file`."""

    adapters: _Adapters = {}
    salts: _Salts = ()


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `[worker.options]`.

    Attributes:
        adapters: The id in a request's `lora_request`, by the adapter's name. If your queries give ids, write
            `7 = 7`. Giving a name another id, or an id another name, drops the worker's blocks.
        salts: The cache salts in use.
        scopes_file: A file with more `adapters` and `salts`, which is read again each second.
        tokens_per_block: The block size, for an engine with no `/server_info`. A size in the events overrides
            it.
        hash_algo: The engine's hash algorithm, for events that do not name it.
        salt_rule: How a salt becomes the id that is hashed. By default each rule is tried, so set it if your
            lists are long.
        token_bytes: A token's width in V2's SHA-256 hash. By default both are tried.
        sink_tokens: The leading tokens that a sliding window always keeps.
        sliding_windows: For the ZMQ stream, set it to false if the model has no sliding windows.
        state_space_layers: For the ZMQ stream, or a bridge that starts late, set it to false if the model has
            no such layers.
        short_snapshots: For a hybrid model on V2, set it to false if every snapshot is at a multiple of the
            block size.
        optional_groups: The `layer_group_id` of each V2 group that reuse does not need, or `[]` if it needs
            them all.
        reuse_match_backoff: The tokens that speculative decoding takes off each match. `kvbus doctor --probe`
            measures it.
        version: The release, which is discovered. One after 1.3.0 is an `estimate` until 32 reported hits
            agree.
    """

    adapters: _Adapters = {}
    salts: _Salts = ()
    scopes_file: _Text | None = None
    tokens_per_block: Annotated[int, Meta(ge=1, le=2**24)] | None = None
    hash_algo: HashAlgo | None = None
    salt_rule: SaltRule | None = None
    token_bytes: Literal[4, 8] | None = None
    sink_tokens: Annotated[int, Meta(ge=0, le=2**24)] = 0
    sliding_windows: bool = True
    state_space_layers: bool = True
    short_snapshots: bool = True
    optional_groups: tuple[Annotated[int, Meta(ge=0)], ...] | None = None
    reuse_match_backoff: Annotated[int, Meta(ge=0, le=2**24)] | None = None
    version: str | None = None

    def listed(self) -> ScopeList:
        """Return the adapters and salts that the options and the `scopes_file` list."""
        return ScopeList(self.adapters, self.salts)


class _WithFile(Options, frozen=True, kw_only=True):
    """Options with the content of their `scopes_file`. As a subclass's field, users cannot set it."""

    file: ScopeList

    def listed(self) -> ScopeList:
        return ScopeList(self.adapters | self.file.adapters, self.salts + self.file.salts)


def with_scopes_file(options: Options) -> Options:
    if options.scopes_file:
        fields = msgspec.structs.asdict(options)
        fields["file"] = _read(options.scopes_file)
        options = _WithFile(**fields)
    names: dict[int, str] = {}
    for name, number in options.listed().adapters.items():
        if names.setdefault(number, name) != name:
            raise KvbusError(f"the adapters {names[number]!r} and {name!r} have the same id; keep one")
    return options


def _read(path: str) -> ScopeList:
    text = read_text(path, setting="scopes_file", largest=LARGEST_FILE)
    try:
        return _parse(text)
    except (ValueError, RecursionError) as error:
        remedy = 'write salts = ["..."], and below it [adapters] with a line "name" = id for each'
        raise KvbusError(f"{path}: {error}; {remedy}") from None


@lru_cache(16)
def _parse(text: str) -> ScopeList:
    """Parse a `scopes_file`. No error may quote the text, because it holds salts."""
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"is not valid TOML ({str(error).rpartition('(')[2]}") from None
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table) or lowered.keys() - {"adapters", "salts"}:
        raise ValueError("has a key other than one `salts` and one `adapters`")
    return msgspec.convert(lowered, ScopeList, strict=False)
