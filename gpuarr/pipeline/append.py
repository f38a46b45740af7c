"""The append pipeline: small batches gather in a buffer, large ones go straight to the codec."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuarr.codecs.spec import ArraySpec
from gpuarr.devices import host
from gpuarr.devices.host import HostArray
from gpuarr.devices.intake import Memory
from gpuarr.formats.stored import ChunkSink, StoredArray
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Grid, plan_chunks
from gpuarr.layout.selection import everything
from gpuarr.pipeline.read import read_selection
from gpuarr.pipeline.settings import Settings
from gpuarr.pipeline.write import open_transfer, write_chunks

Resize = Callable[[ArraySpec], ChunkSink]

BUFFER_BYTES = 32 << 20  # shared by all the arrays of one Writer
DIRECT_BYTES = 8 << 20  # a batch this large is not worth copying


def _no_progress(count: int) -> None:
    pass


def _rows(memory: Memory, start: int, stop: int) -> Memory:
    shape = (stop - start, *memory.shape[1:])
    return memory.restride(start * memory.strides[0], shape, memory.strides)


class GrowingArray:
    """A dense array: rows that fill whole chunks in the file, then rows in a host buffer."""

    def __init__(self, spec: ArraySpec, settings: Settings, buffer_bytes: int) -> None:
        """Call `load_last_rows` next if `needs_last_rows`."""
        self._spec, self._settings = spec, settings
        self._height = spec.chunks[0]
        self._row_bytes = math.prod(spec.shape[1:]) * spec.dtype.itemsize
        chunk_rows = buffer_bytes // max(1, self._height * self._row_bytes)
        self._capacity = max(1, chunk_rows) * self._height
        self._buffer = np.empty((0, *spec.shape[1:]), bits_dtype(spec.dtype))
        self.rows = spec.shape[0]
        self._written = self.rows - self.rows % self._height if self._row_bytes else self.rows

    @property
    def spec(self) -> ArraySpec:
        return self._with_rows(self.rows)

    @property
    def needs_last_rows(self) -> bool:
        return len(self._buffer) < self.rows - self._written

    def load_last_rows(self, stored: StoredArray) -> None:
        """Read back the chunks that are not full, which the next commit rewrites."""
        selection = (range(self._written, self.rows), *everything(self._spec.shape[1:]))
        self._buffer = host.allocate(tuple(map(len, selection)), self._buffer.dtype)
        target = HostArray(self._buffer, self._spec.dtype, True)
        read_selection(
            stored, selection, target, Settings("cpu", self._settings.threads), _no_progress
        )

    def buffer(self, batch: Memory) -> bool:
        """Take a batch if that needs no writing."""
        count = batch.shape[0]
        if not self._row_bytes:
            self._written = self.rows = self.rows + count
        elif self._is_large(count) or self.rows - self._written + count >= self._capacity:
            return False
        else:
            self._copy(batch)
        return True

    def append(self, batch: Memory, resize: Resize) -> None:
        if self.buffer(batch):
            return
        start, count = 0, batch.shape[0]
        if self._is_large(count):
            start = min(count, -self.rows % self._height)
            self._copy(_rows(batch, 0, start))
            if whole := (count - start) // self._height * self._height:
                self._write_buffer_then(_rows(batch, start, start + whole), resize)
                start += whole
        while True:
            if self.rows - self._written >= self._capacity:
                self.write_full_chunks(resize)
            if start == count:
                return
            stop = min(count, start + self._capacity - (self.rows - self._written))
            self._copy(_rows(batch, start, stop))
            start = stop

    def drop_last_chunks(self, resize: Resize) -> None:
        """Take the chunks that are not full out of the file. Their rows are in the buffer."""
        resize(self._with_rows(self._written))

    def write_full_chunks(self, resize: Resize) -> None:
        whole, rest = divmod(self.rows - self._written, self._height)
        if count := whole * self._height:
            self._write(self._buffered(count), resize)
            self._written += count
            self._buffer[:rest] = self._buffer[count : count + rest]

    def write_last_chunks(self, resize: Resize) -> None:
        """For a commit. The rows stay in the buffer, since their chunks will grow."""
        self._write(self._buffered(self.rows - self._written), resize)

    def _is_large(self, count: int) -> bool:
        return count * self._row_bytes >= DIRECT_BYTES and count >= self._height

    def _with_rows(self, rows: int) -> ArraySpec:
        return replace(self._spec, shape=(rows, *self._spec.shape[1:]))

    def _buffered(self, count: int) -> HostArray:
        return HostArray(self._buffer[:count], self._spec.dtype)

    def _write_buffer_then(self, batch: Memory, resize: Resize) -> None:
        """Both fill whole chunks. They share one run of the workers, so that none sits idle."""
        self._write(batch, resize, before=self._buffered(self.rows - self._written))
        self._written = self.rows = self.rows + batch.shape[0]

    def _write(self, source: Memory, resize: Resize, before: HostArray | None = None) -> None:
        spec = self._with_rows(self._written + source.shape[0] + (before.shape[0] if before else 0))
        first_chunk = self._written // self._height * spec.grid.index_strides[0]
        write_chunks(source, spec, resize(spec), self._settings, _no_progress, first_chunk, before)

    def _copy(self, batch: Memory) -> None:
        start, count = self.rows - self._written, batch.shape[0]
        if start + count > len(self._buffer):
            self._enlarge(start + count)
        target = self._buffer[start : start + count]
        if isinstance(batch, HostArray):
            target[...] = batch.bits
        elif count:
            _download(batch, target)
        self.rows += count

    def _enlarge(self, rows: int) -> None:
        # Pages that are never touched cost nothing, so only a huge buffer grows by steps.
        wanted = max(2 * rows, BUFFER_BYTES // self._row_bytes)
        shape = (min(wanted, self._capacity), *self._buffer.shape[1:])
        kept = self._buffer[: self.rows - self._written]
        self._buffer = np.empty(shape, kept.dtype)
        self._buffer[: len(kept)] = kept


def _download(batch: Memory, target: np.ndarray) -> None:
    item_bytes = target.dtype.itemsize
    slabs = Grid(target.shape, plan_chunks(target.shape, item_bytes, CHUNK_BYTES)[0], item_bytes)
    with open_transfer(batch, min(slabs.chunk_bytes, target.nbytes)) as transfer:
        for box in map(slabs.box, range(slabs.count)):
            target[box] = transfer.fetch(0, box)()
