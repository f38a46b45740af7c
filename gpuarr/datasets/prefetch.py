"""The threads behind one pass of a Loader.

One thread reads, so that the disk sees a single stream; some decode behind it, and others make
batches. Only the consumer hands out windows and batches, so no thread ever waits for it, and an
abandoned pass just falls idle.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpuarr import process
from gpuarr.buffers import BufferPool
from gpuarr.datasets import order
from gpuarr.datasets.columns import Allocate, Loaded, load_rows
from gpuarr.datasets.gpu_rows import GpuRows, GpuWindows
from gpuarr.datasets.joined import Column, Rows, model_of
from gpuarr.datasets.planning import Plan
from gpuarr.datasets.ranks import Role
from gpuarr.devices.cuda import DeviceArray
from gpuarr.devices.feed import StagedBatch
from gpuarr.devices.host import available_cores
from gpuarr.devices.placement import Placement
from gpuarr.layout.grid import CHUNK_BYTES, Shape, round_up
from gpuarr.layout.selection import Positions
from gpuarr.pipeline.call import Call, Settings
from gpuarr.scheduler import MEMORY_BUDGET, Job, Window
from gpuarr.threads import Pool, Task

_BATCHES_BYTES = MEMORY_BUDGET // 2
_DECODING_BYTES = MEMORY_BUDGET * 3 // 8
_PATIENCE_SECONDS = 0.5  # at the end of a pass, for a transform that is still running
_ALIGNMENT = 64


@dataclass(frozen=True)
class Share:
    """What one rank reads in every pass, and where it delivers."""

    role: Role
    placement: Placement
    batches: order.Batches
    columns: Sequence[Column]
    rows: Rows
    plan: Plan
    pads: dict[str, np.ndarray]
    resident: dict[str, Loaded | GpuRows]  # the first pass fills it


class _RowsInMemory(NamedTuple):
    first: int  # the place of its first row in the line of all ranks' rows
    positions: Positions
    picks: np.ndarray
    streamed: dict[str, Loaded | GpuRows]


class _Batch(Job):
    threaded = is_quick = True
    staged: StagedBatch | None = None

    def __init__(self, make: Callable[[], StagedBatch], nbytes: int) -> None:
        self._make, self.nbytes = make, nbytes

    def run(self) -> None:
        self.staged = self._make()


class Prefetcher:
    """Gives `finish(batch, number)` for each batch from `first` on, within a `with` block."""

    def __init__(
        self,
        share: Share,
        epoch: order.Epoch,
        first: int,
        threads: int | None,
        on_gpu: GpuWindows,
        finish: Callable[[dict[str, Any], int], StagedBatch],
    ) -> None:
        self._share, self._epoch, self._on_gpu, self._finish = share, epoch, on_gpu, finish
        self._taken = self._started = first
        self._threads, self._cores = threads, threads or available_cores()
        self._planned: Iterator[range] = (w for w in epoch.windows() if w.stop > first)
        self._reader = Pool(0 if process.holds_h5py() else 1)  # a thread would wait for its lock
        size = share.plan.layout.window_bytes or 0
        self._window_memory = deque(np.empty(size, np.uint8) for _ in range(2))  # they take turns
        self._windows: deque[tuple[range, Task[_RowsInMemory]]] = deque()
        self._workers = Window(self._cores, _BATCHES_BYTES, ahead=True)
        self._batches: deque[_Batch] = deque()
        self._batch_memory = BufferPool(_BATCHES_BYTES // 4)
        self._largest, self._typical = -1, Job()  # which stands for any batch
        self._typical.nbytes = _BATCHES_BYTES // 2  # until one's size is known

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self._reader.close()
        self._workers.close(_PATIENCE_SECONDS)
        self._reader.join(deadline)
        for _, window in self._windows:
            window.error = None  # its traceback leads back to the task, and so to the buffers
        for kept in (self._batches, self._windows, self._window_memory, self._batch_memory):
            kept.clear()
        self._on_gpu.clear()

    def start(self) -> None:
        """Have the next window read, and as many batches in the making as there is room for."""
        for batches in itertools.islice(self._planned, 2 - len(self._windows)):
            self._window_memory.rotate()
            read = partial(self._read, batches, self._window_memory[0], self._on_gpu.next_window())
            self._windows.append((batches, self._reader.submit(read)))
        for batches, window in self._windows:
            while self._started in batches and self._workers.has_room(self._typical):
                batch = _Batch(partial(self._make, window, self._started), self._typical.nbytes)
                self._workers.add(batch)
                self._batches.append(batch)
                self._started += 1

    def is_ready(self) -> bool:
        """Whether `take` would neither wait nor raise."""
        return bool(self._batches) and self._batches[0].staged is not None

    def take(self) -> StagedBatch:
        """The next batch. `start` must have been called since the last one."""
        self._workers.finish(self._workers.finished + 1)
        staged = self._batches.popleft().staged
        assert staged is not None
        if staged.nbytes > self._largest:
            self._largest = staged.nbytes
            self._typical.nbytes = max(staged.nbytes, _BATCHES_BYTES // (2 * self._cores))
            if self._threads:  # the user gets that many, whatever memory they take
                self._typical.nbytes = _BATCHES_BYTES // (self._threads + 1)
        self._taken += 1
        if self._taken == self._windows[0][0].stop:
            self._windows.popleft()
        return staged

    def _read(
        self, batches: range, memory: np.ndarray, on_gpu: dict[str, DeviceArray]
    ) -> _RowsInMemory:
        share, streamed = self._share, {}
        positions, picks = self._epoch.rows(batches)
        allocate = _parts_of(memory)
        chunk_bytes = max(model_of(column).values.grid.chunk_bytes for column in share.columns)
        affordable = max(1, _DECODING_BYTES // (3 * max(CHUNK_BYTES, chunk_bytes)))

        def load(column: Column, rows: Rows, allocate: Allocate) -> Loaded | GpuRows:
            found = GpuRows.load(column, rows, on_gpu.get(column.name))
            return found or load_rows(column, rows, call, allocate)

        with Call(Settings("cpu", self._threads or min(self._cores, affordable))) as call:
            for column in share.columns:
                if column.name not in share.plan.resident:
                    rows = order.pick(share.rows, positions)
                    streamed[column.name] = load(column, rows, allocate)
                elif column.name not in share.resident:
                    share.resident[column.name] = load(column, share.rows, np.empty)
        return _RowsInMemory(share.batches.start(batches.start), positions, picks, streamed)

    def _make(self, pending: Task[_RowsInMemory], number: int) -> StagedBatch:
        share, window = self._share, self._reader.take(pending)
        start, stop = share.batches.start(number), share.batches.start(number + 1)
        picks = window.picks[start - window.first : stop - window.first]
        positions = order.pick(window.positions, picks)
        batch: dict[str, Any] = {}
        for column in share.columns:
            pad, allocate = share.pads.get(column.name), self._batch_memory.empty
            if column.name in window.streamed:
                batch |= window.streamed[column.name].batch(picks, pad, allocate)
            else:
                batch |= share.resident[column.name].batch(positions, pad, allocate)
        return self._finish(batch, number)


def _parts_of(memory: np.ndarray) -> Allocate:
    """A window's arrays share one buffer, since their shares of it change from window to window."""

    def allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
        nonlocal memory
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or not 0 < size <= len(memory):  # a batch can be larger than a window
            return np.empty(shape, dtype)
        part, memory = memory[:size], memory[round_up(size, _ALIGNMENT) :]
        return part.view(dtype).reshape(shape)

    return allocate
