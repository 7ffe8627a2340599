"""`match_batch`'s arguments, checked and laid out as arrays for either kind of index."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvbus.base.hashing import CanonicalHash, Media
from kvbus.consumer.block_index import BlockIndex
from kvbus.native import _native

Words: TypeAlias = NDArray[np.uint64]

TOKEN_TYPES = tuple(map(np.dtype, (np.uint32, np.int32, np.uint64, np.int64)))
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_LONGEST = 2**31 - 1  # answers are int32
_NOT_FLAT = "with offsets, the tokens must be one flat array of integers"


class Batch(NamedTuple):
    tokens: Any  # a list of prompts; or with offsets one flat array, of NumPy or on a GPU
    offsets: Words | None
    states: Words  # a row for each prompt: the first state of each of its scopes, padded with the last
    media: Words  # sorted rows of a prompt's number, a position and a mark


def on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def read_prompts(prompts: Any, offsets: Any) -> tuple[Any, Words | None]:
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


def _offsets(offsets: Any, total: int) -> Words:
    if on_gpu(offsets):
        raise TypeError("offsets must be in host memory, wherever the tokens are; copy them there")
    given = np.asarray(offsets)
    if given.ndim == 1 and given.size and given.dtype.kind in "iu" and (given[0], given[-1]) == (0, total):
        bounds = given.astype(np.uint64)
        if (np.diff(bounds) <= _LONGEST).all():  # a step down wraps around
            return bounds
    raise ValueError(
        f"offsets must be integers that rise from 0 to the number of tokens, {total}: "
        "one more than there are prompts, and under 2^31 apart"
    )


def first_states(
    canonical: CanonicalHash,
    scopes_of: Callable[[str], tuple[str, ...]],
    count: int,
    model: str | Sequence[str],
    adapter: str | Sequence[str | None] | None,
    salt: str | Sequence[str | None] | None,
) -> Words:
    given = {"model": model, "adapter": adapter, "salt": salt}
    rows = 1 if all(map(_is_one, given.values())) else count
    columns = [
        [value] * rows if _is_one(value) else _one_each(name, value, count) for name, value in given.items()
    ]
    numbers: dict[tuple[Any, ...], int] = {}
    chosen = [numbers.setdefault(scope, len(numbers)) for scope in zip(*columns, strict=True)]
    found = [[canonical.first_state(scope, *rest) for scope in scopes_of(name)] for name, *rest in numbers]
    width = max(map(len, found), default=1)
    padded = np.array([states + states[-1:] * (width - len(states)) for states in found], np.uint64)
    return padded.reshape(-1, width)[chosen].repeat(count if rows == 1 else 1, axis=0)


def media_marks(canonical: CanonicalHash, count: int, media: Sequence[Iterable[Media]] | None) -> Words:
    rows = []
    if media is not None and len(media):
        if isinstance(media[0], Media):
            raise TypeError("in a batch, media has a list of items for each prompt")
        for number, items in enumerate(_one_each("media", media, count)):
            rows += [(number, *mark) for mark in sorted(canonical.marks(items))]
    return np.array(rows, np.uint64).reshape(-1, 3)


def _is_one(value: object) -> bool:
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    listed = list(values)
    if len(listed) != count:
        raise ValueError(f"there are {count} prompts, but {name} lists {len(listed)}; give one for each")
    return listed


def match(index: BlockIndex, batch: Batch, workers: Sequence[str], threads: int | None) -> Any:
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
