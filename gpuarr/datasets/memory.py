"""Reusing a Loader's host memory. Fresh memory costs a page fault for every page."""

import contextlib
import math
import weakref
from collections import deque
from typing import Self

import numpy as np

from gpuarr.layout.grid import Shape

_ALIGNMENT = 64
_WORTH_RECYCLING_BYTES = 256 << 10


class Arena:
    """One window's memory, which a later window takes over."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._memory: np.ndarray | None = None

    def emptied(self) -> Self:
        self._used = 0
        return self

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if not size or dtype.hasobject:
            return np.empty(shape, dtype)
        if start + size > self._size:  # a single batch can be larger than a window should be
            self._memory = None
            return np.empty(shape, dtype)
        if self._memory is None:
            self._memory = np.empty(self._size, np.uint8)
        self._used += size + -size % _ALIGNMENT
        return self._memory[start : start + size].view(dtype).reshape(shape)


class Recycler:
    """Memory for one array of each batch. It is reused only once the last view of it is gone."""

    def __init__(self, most_idle: int) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=most_idle)
        self._last_size: int | None = None

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_RECYCLING_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Going through a memoryview makes this the base of every view, rather than `memory`.
        lease = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(lease, _give_back, weakref.ref(self._free), memory)
        return lease.view(dtype).reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        varies, self._last_size = self._last_size not in (None, size), size
        with contextlib.suppress(IndexError):
            if size <= len(memory := self._free.pop()) <= 4 * size:
                return memory
        # Room for the longer batches to come. Pages that are never touched cost nothing.
        return np.empty(size * 3 // 2 if varies else size, np.uint8)


def _give_back(free: "weakref.ref[deque[np.ndarray]]", memory: np.ndarray) -> None:
    if (alive := free()) is not None:
        alive.append(memory)
