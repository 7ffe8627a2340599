"""Launches the kernels of queries.cu, on as many prompts at a time as the scratch memory holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.consumer.batch import Words
from kvbus.consumer.cuda.device import DeviceArray
from kvbus.consumer.cuda.memory import Heap

SURVEY, KEEP_RESERVE = 1, 2
SURVEY_CELLS = 5
_PRIME = 2**61 - 1
_FAN = 16
_LEVEL_BYTES = 8 / (_FAN - 1)  # for each token


class Queries:
    def __init__(self, heap: Heap, base: int, key0: int, key1: int) -> None:
        self._heap, self._device = heap, heap.device
        powers = [pow(base, digit * _FAN**level, _PRIME) for level in range(16) for digit in range(_FAN)]
        self._secret = np.array([key0, key1, *powers], np.uint64)

    def match(
        self,
        tokens: NDArray[Any] | DeviceArray,
        offsets: Words,
        states: Words,
        media: Words,
        columns: Words,
        how: int,
        out: NDArray[np.int32] | DeviceArray,
    ) -> None:
        """Fill `out`, and wait for it."""
        row_bytes = 4 * len(columns) * (SURVEY_CELLS if how & SURVEY else 1)
        width = tokens.dtype.itemsize
        most = 2**31 - 1 if tokens.dtype == np.int32 else 2**32 - 1
        media_offsets = np.searchsorted(media[:, 0], np.arange(len(offsets), dtype=np.uint64)).astype(
            np.uint64
        )
        per_token = _LEVEL_BYTES + (0 if isinstance(tokens, DeviceArray) else width)
        per_prompt = 16 + 8 * states.shape[1] + (0 if isinstance(out, DeviceArray) else row_bytes)
        costs = offsets * per_token + np.arange(len(offsets)) * per_prompt + media_offsets * 16

        for first, end in _pieces(
            costs, self._heap.scratch_size - self._secret.nbytes - columns.nbytes - 512
        ):
            start = int(offsets[first]) // _FAN * _FAN  # so that runs are as aligned as the array is
            size = int(offsets[end]) - start
            bad = np.zeros(1, np.uint64)
            bad_at, secret, columns_at, offsets_at, states_at, media_offsets_at, media_at, *spaces = (
                self._heap.stage(
                    [
                        bad,
                        self._secret,
                        columns,
                        offsets[first : end + 1] - np.uint64(start),
                        states[first:end],
                        media_offsets[first : end + 1] - media_offsets[first],
                        np.ascontiguousarray(media[media_offsets[first] : media_offsets[end], 1:]),
                    ],
                    8 * (size // (_FAN - 1)),
                    0 if isinstance(tokens, DeviceArray) else size * width,
                    0 if isinstance(out, DeviceArray) else (end - first) * row_bytes,
                )
            )
            levels, tokens_at, out_at = spaces
            if isinstance(tokens, DeviceArray):
                tokens_at = tokens.ptr + start * width
            else:
                self._device.upload(tokens_at, tokens[start : start + size])
            if isinstance(out, DeviceArray):
                out_at = out.ptr + first * row_bytes

            sequence = (secret, tokens_at, size, width)
            self._launch("sum_runs", -(-size // _FAN), *sequence, most, levels, bad_at)
            self._scan(secret, levels, size // _FAN)
            prompts = (offsets_at, states_at, states.shape[1], media_offsets_at, media_at)
            threads, workers = (end - first) * len(columns), (columns_at, len(columns))
            self._launch("match_prompts", threads, *sequence, levels, *prompts, *workers, how, out_at)
            if not isinstance(out, DeviceArray):
                self._device.download(out[first:end], out_at)
            self._device.download(bad, bad_at)
            if bad[0]:
                raise ValueError("a token is outside 0 to 4294967295; pass token ids")

    def match_hashes(
        self, hashes: Words, step: int, length: int, columns: Words, how: int
    ) -> NDArray[np.int32]:
        out = np.empty((len(columns), SURVEY_CELLS), np.int32)
        hashes_at, columns_at, out_at = self._heap.stage([hashes, columns], out.nbytes + 1)
        self._launch("match_hashes", len(columns), hashes_at, step, length, columns_at, how, out_at)
        self._device.download(out, out_at)
        return out

    def _scan(self, secret: int, level: int, items: int) -> None:
        height = 1
        while items > 1:
            self._launch("scan_level", -(-items // _FAN), secret, level, items, height)
            level, items, height = level + 8 * items, items // _FAN, height + 1

    def _launch(self, kernel: str, threads: int, *arguments: int) -> None:
        if threads:
            self._device.launch(kernel, threads, *arguments)


def _pieces(costs: NDArray[Any], budget: int) -> Iterator[tuple[int, int]]:
    """Ranges of prompts within the budget, or of one that exceeds it. `costs` is a running total from 0."""
    first = 0
    while first < len(costs) - 1:
        end = max(int(np.searchsorted(costs, costs[first] + budget, "right")) - 1, first + 1)
        yield first, end
        first = end
