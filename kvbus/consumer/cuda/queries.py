"""Launches the kernels of queries.cu, on as many prompts at a time as the scratch memory holds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbus.consumer.batch import Uint64Array
from kvbus.consumer.cuda.device import DeviceArray
from kvbus.consumer.cuda.memory import DeviceHeap

# The kernels' flags. SURVEY asks for the five figures of a survey instead of one, and KEEP_RESERVE leaves
# out the tokens that the engine always computes.
SURVEY, KEEP_RESERVE = 1, 2
SURVEY_CELLS = 5
_PRIME = 2**61 - 1
_FAN_OUT = 16
_LEVEL_BYTES = 8 / (_FAN_OUT - 1)  # the scan's working memory for each token


class QueryLauncher:
    """Runs queries on the GPU, under the hash that `base` and the two SipHash keys define."""

    def __init__(self, heap: DeviceHeap, base: int, key0: int, key1: int) -> None:
        self._heap, self._device = heap, heap.device
        powers = [
            pow(base, digit * _FAN_OUT**level, _PRIME) for level in range(16) for digit in range(_FAN_OUT)
        ]
        self._secret = np.array([key0, key1, *powers], np.uint64)

    def match(
        self,
        tokens: NDArray[Any] | DeviceArray,
        offsets: Uint64Array,
        states: Uint64Array,
        media: Uint64Array,
        columns: Uint64Array,
        flags: int,
        out: NDArray[np.int32] | DeviceArray,
    ) -> None:
        """Fill `out` with the answer for each prompt and column, and wait until it is complete."""
        row_bytes = 4 * len(columns) * (SURVEY_CELLS if flags & SURVEY else 1)
        width = tokens.dtype.itemsize
        most = 2**31 - 1 if tokens.dtype == np.int32 else 2**32 - 1
        media_offsets = np.searchsorted(media[:, 0], np.arange(len(offsets), dtype=np.uint64)).astype(
            np.uint64
        )
        per_token = _LEVEL_BYTES + (0 if isinstance(tokens, DeviceArray) else width)
        per_prompt = 16 + 8 * states.shape[1] + (0 if isinstance(out, DeviceArray) else row_bytes)
        costs = offsets * per_token + np.arange(len(offsets)) * per_prompt + media_offsets * 16

        for first, end in _prompt_ranges(
            costs, self._heap.scratch_size - self._secret.nbytes - columns.nbytes - 512
        ):
            start = int(offsets[first]) // _FAN_OUT * _FAN_OUT  # so that runs are as aligned as the array is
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
                    8 * (size // (_FAN_OUT - 1)),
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
            self._launch("sum_runs", -(-size // _FAN_OUT), *sequence, most, levels, bad_at)
            self._scan(secret, levels, size // _FAN_OUT)
            prompts = (offsets_at, states_at, states.shape[1], media_offsets_at, media_at)
            threads, workers = (end - first) * len(columns), (columns_at, len(columns))
            self._launch("match_prompts", threads, *sequence, levels, *prompts, *workers, flags, out_at)
            if not isinstance(out, DeviceArray):
                self._device.download(out[first:end], out_at)
            self._device.download(bad, bad_at)
            if bad[0]:
                raise ValueError("a token is outside 0 to 4294967295; pass token ids")

    def match_hashes(
        self, hashes: Uint64Array, step: int, length: int, columns: Uint64Array, flags: int
    ) -> NDArray[np.int32]:
        out = np.empty((len(columns), SURVEY_CELLS), np.int32)
        hashes_at, columns_at, out_at = self._heap.stage([hashes, columns], out.nbytes + 1)
        self._launch("match_hashes", len(columns), hashes_at, step, length, columns_at, flags, out_at)
        self._device.download(out, out_at)
        return out

    def _scan(self, secret: int, level: int, items: int) -> None:
        height = 1
        while items > 1:
            self._launch("scan_level", -(-items // _FAN_OUT), secret, level, items, height)
            level, items, height = level + 8 * items, items // _FAN_OUT, height + 1

    def _launch(self, kernel: str, threads: int, *arguments: int) -> None:
        if threads:
            self._device.launch(kernel, threads, *arguments)


def _prompt_ranges(costs: NDArray[Any], budget: int) -> Iterator[tuple[int, int]]:
    """Split the prompts into ranges that fit the budget. A prompt that exceeds it gets its own range.

    `costs` is the running total of the prompts' bytes, starting at 0.
    """
    first = 0
    while first < len(costs) - 1:
        end = max(int(np.searchsorted(costs, costs[first] + budget, "right")) - 1, first + 1)
        yield first, end
        first = end
