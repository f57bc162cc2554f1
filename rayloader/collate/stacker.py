"""`np.stack`, on several threads and into a file when the arrays are large."""

from __future__ import annotations

import math
import operator
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_THREADS = 4  # copying is bound by memory, and every worker may do it at once


@dataclass(frozen=True)
class TensorStacker:
    """Stacks arrays of one shape along a new axis. It holds no thread or file between calls."""

    parallel: bool = True
    parallel_threshold: int = 1 << 19
    """Arrays of more elements than this, each, are copied by several threads."""
    memory_mapping: bool = False
    """Whether very large results are an `np.memmap` on an unlinked file in `TMPDIR`."""
    memory_mapping_threshold: int = 64 << 20
    """The bytes from which a result is very large."""

    def __post_init__(self) -> None:
        for name in ("parallel_threshold", "memory_mapping_threshold"):
            if operator.index(getattr(self, name)) < 0:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")

    def stack(self, arrays: Sequence[Any], dim: int = 0) -> np.ndarray:
        """A new array equal to `np.stack(arrays, axis=dim)`."""
        parts = list(map(np.asarray, arrays))
        if not parts:
            raise ValueError("cannot stack an empty list: it needs at least one array")
        first = parts[0]
        shape = first.shape
        if not -len(shape) - 1 <= operator.index(dim) <= len(shape):
            raise ValueError(
                f"dim={dim} is outside {-len(shape) - 1} to {len(shape)}, "
                f"the places for a new axis in shape {shape}"
            )
        for index, part in enumerate(parts):
            if part.shape != shape:
                raise ValueError(
                    f"array at index {index} has shape {part.shape} and the one at index 0 has "
                    f"{shape}: stacking needs one shape. PadCollate pads an uneven first axis."
                )
        dim %= len(shape) + 1
        dtype = np.result_type(*{part.dtype for part in parts})
        out = self._allocate((*shape[:dim], len(parts), *shape[dim:]), dtype)
        threads = 1
        if self.parallel and first.size > self.parallel_threshold:
            threads = min(len(parts), _MOST_THREADS, max(2, os.cpu_count() or 1))
        _copy(parts, np.asarray(out), dim, threads)
        return out

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        large = size >= max(1, self.memory_mapping_threshold)
        if not (self.memory_mapping and large) or dtype.hasobject:
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile(prefix="rayloader-") as file:
            if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError, not a SIGBUS
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, dtype, "r+", shape=shape)


def _copy(parts: list[np.ndarray], out: np.ndarray, dim: int, threads: int) -> None:
    def copy_share(share: int) -> None:
        start, stop = len(parts) * share // threads, len(parts) * (share + 1) // threads
        if dim == 0 and out.ndim > 1:
            np.concatenate(parts[start:stop], out=out[start:stop].reshape(rows(stop - start)))
        else:
            np.stack(parts[start:stop], dim, out[(slice(None),) * dim + (slice(start, stop),)])

    def rows(count: int) -> tuple[int, ...]:
        return (count * out.shape[1], *out.shape[2:])

    if threads == 1:
        copy_share(0)
        return
    with ThreadPoolExecutor(threads - 1, "rayloader-stack") as pool:
        others = pool.map(copy_share, range(1, threads))
        copy_share(0)
        list(others)
