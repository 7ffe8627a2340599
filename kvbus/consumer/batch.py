"""Checks the arguments of `match_batch`, and lays them out as arrays for the CPU or the GPU index."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvbus.base.hashing import CanonicalHash, Media
from kvbus.consumer.block_index import BlockIndex
from kvbus.native import _native

Uint64Array: TypeAlias = NDArray[np.uint64]

TOKEN_TYPES = tuple(map(np.dtype, (np.uint32, np.int32, np.uint64, np.int64)))
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_LONGEST_PROMPT = 2**31 - 1  # answers are int32
_NOT_FLAT = "with offsets, the tokens must be one flat array of integers"


class PromptBatch(NamedTuple):
    """Many prompts, in the form that both kinds of index read.

    Attributes:
        tokens: A list of prompts or, with `offsets`, one flat array in host or GPU memory.
        offsets: Where each prompt starts in the flat array, followed by the array's length.
        states: A row for each prompt, with the hash's first state for each model that the prompt's model name
            can mean. A short row is padded by repeating its last state.
        media: Sorted rows of a prompt's number, a token position, and what a media item adds to that token.
    """

    tokens: Any
    offsets: Uint64Array | None
    states: Uint64Array
    media: Uint64Array


def on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def read_prompts(prompts: Any, offsets: Any) -> tuple[Any, Uint64Array | None]:
    """Check the caller's prompts and offsets, and return the `tokens` and `offsets` of a `PromptBatch`."""
    if offsets is None:
        if not on_gpu(prompts):
            prompts = list(prompts)
        if on_gpu(prompts) or (prompts and on_gpu(prompts[0])):
            raise TypeError("tokens on a GPU must be one flat array; join them, and pass offsets=")
        if prompts and isinstance(prompts[0], int | np.integer):
            raise TypeError("match_batch takes a list of prompts; for one flat array, pass offsets= too")
        return prompts, None
    if not on_gpu(prompts):
        prompts = _flat(prompts)
    shape = prompts.shape if hasattr(prompts, "shape") else prompts.__cuda_array_interface__["shape"]
    if len(shape) != 1:
        raise TypeError(_NOT_FLAT)
    return prompts, _offsets(offsets, shape[0])


def _flat(tokens: Any) -> NDArray[Any]:
    if isinstance(tokens, list | tuple | range | str | bytes | bytearray):
        return np.frombuffer(_native.flatten([tokens])[0], np.uint32)
    flat = np.asarray(tokens)
    if flat.dtype.kind not in "iu":
        raise TypeError(_NOT_FLAT)
    return np.require(flat, flat.dtype if flat.dtype in TOKEN_TYPES else np.int64, ["C", "A"])


def _offsets(offsets: Any, total: int) -> Uint64Array:
    if on_gpu(offsets):
        raise TypeError("offsets must be in host memory, wherever the tokens are; copy them there")
    given = np.asarray(offsets)
    if given.ndim == 1 and given.size and given.dtype.kind in "iu" and (given[0], given[-1]) == (0, total):
        bounds = given.astype(np.uint64)
        if (np.diff(bounds) <= _LONGEST_PROMPT).all():  # being unsigned, a decrease shows as a huge step
            return bounds
    raise ValueError(
        f"offsets must be integers that rise from 0 to the number of tokens, {total}: "
        "one more than there are prompts, and under 2^31 apart"
    )


def first_states(
    canonical: CanonicalHash,
    models_for: Callable[[str], tuple[str, ...]],
    count: int,
    model: str | Sequence[str],
    adapter: str | Sequence[str | None] | None,
    salt: str | Sequence[str | None] | None,
) -> Uint64Array:
    """Return the `states` of a `PromptBatch` of `count` prompts. Each distinct row is computed once."""
    given = {"model": model, "adapter": adapter, "salt": salt}
    rows = 1 if all(map(_is_single_value, given.values())) else count
    columns = [
        [value] * rows if _is_single_value(value) else _one_per_prompt(name, value, count)
        for name, value in given.items()
    ]
    numbers: dict[tuple[Any, ...], int] = {}
    chosen = [numbers.setdefault(scope, len(numbers)) for scope in zip(*columns, strict=True)]
    found = [[canonical.first_state(each, *rest) for each in models_for(name)] for name, *rest in numbers]
    width = max(map(len, found), default=1)
    padded = np.array([states + states[-1:] * (width - len(states)) for states in found], np.uint64)
    return padded.reshape(-1, width)[chosen].repeat(count if rows == 1 else 1, axis=0)


def media_marks(canonical: CanonicalHash, count: int, media: Sequence[Iterable[Media]] | None) -> Uint64Array:
    """Return the `media` of a `PromptBatch` of `count` prompts."""
    rows = []
    if media is not None and len(media):
        if isinstance(media[0], Media):
            raise TypeError("in a batch, media has a list of items for each prompt")
        for number, items in enumerate(_one_per_prompt("media", media, count)):
            rows += [(number, *mark) for mark in sorted(canonical.marks(items))]
    return np.array(rows, np.uint64).reshape(-1, 3)


def _is_single_value(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _one_per_prompt(name: str, values: Any, count: int) -> list[Any]:
    listed = list(values)
    if len(listed) != count:
        raise ValueError(f"there are {count} prompts, but {name} lists {len(listed)}; give one for each")
    return listed


def match(index: BlockIndex, batch: PromptBatch, workers: Sequence[str], threads: int | None) -> Any:
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    if not isinstance(index, _native.Index):
        return index.match_batch(batch, workers)
    if on_gpu(batch.tokens):
        raise TypeError('the tokens are on a GPU, and the index is not; connect with device="cuda"')
    tokens = np.zeros((len(batch.states), len(workers)), np.int32)
    columns = {name: column for column, name in enumerate(workers)}
    index.match_batch(*batch, columns, tokens, threads or _cores())
    return tokens


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
