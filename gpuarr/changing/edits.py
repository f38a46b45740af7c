"""The arrays of a file that is being edited: reading them as they now are, and changing them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuarr import interrupts
from gpuarr.changing.edges import EdgeSink, edges_of, with_edges
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, as_one_row
from gpuarr.engines.cpu import encoder
from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import GpuarrError
from gpuarr.formats.arrays import ArrayView, StoredArray
from gpuarr.formats.hdf5.last_chunks import hold_in_memory
from gpuarr.formats.manifest import Manifest
from gpuarr.formats.writing import ChunkSink
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import Box, Grid, box_shape
from gpuarr.layout.selection import (
    Pieces,
    Selection,
    from_box,
    is_unbroken,
    selection_shape,
    take,
    within,
)
from gpuarr.pipeline import engine_choice
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.fetching import to_host
from gpuarr.pipeline.parts import Write, grouped
from gpuarr.pipeline.write import write_all
from gpuarr.scheduler import MEMORY_BUDGET

if TYPE_CHECKING:  # it imports h5py
    from gpuarr.formats.hdf5.editing import Hdf5Editor

_MOST_DIRTY_BYTES = MEMORY_BUDGET // 4
_COPIED_BYTES = MEMORY_BUDGET // 16  # of stored chunks, for a read to decode together
_INDEX_BYTES = 64  # that such a copy takes for each of the array's chunks
_WRITES_AT_ONCE = 4096

Guard = Callable[[], AbstractContextManager[None]]  # a block in which the file is open, and locked


class Edits:
    """A chunk that is changed in part waits in memory, so that a loop over rows encodes it once.

    After an error from a change, it is of no further use.
    """

    def __init__(self, path: str, editor: "Hdf5Editor") -> None:
        self.path, self.editor, self.changed = path, editor, False
        self._is_busy = False  # in a step that another must not enter
        self._dirty: dict[tuple[str, int], np.ndarray] = {}  # by array and index
        self._dirty_bytes = 0

    def add(self, more: Manifest, sources: Iterable[Memory] | None, call: Call) -> None:
        """Without `sources`, the new arrays are zeros."""
        with self._changing():
            self.editor.add(more)
            rows = (self._as_source(s if s.shape else as_one_row(s)) for s in sources or ())
            write_all(map(Write, rows, more.arrays), self.editor, call)

    def remove(self, name: str, keep_group: bool) -> None:
        parts = self.editor.parts(name)
        with self._changing():
            self._forget([key for key in self._dirty if key[0] in parts])
            self.editor.remove(name, keep_group)

    def assign(self, name: str, selection: Selection, source: Memory, call: Call) -> None:
        """`source` has the selection's shape, which is not empty, and the array's dtype."""
        spec = self.editor.spec(name)
        grid, inner = spec.grid, _whole_chunks(selection, spec.grid)
        whole, cut, source = list[Write](), [], self._as_source(source)
        with self._changing():
            for index, part, box in _by_chunk(selection, grid):
                if box_shape(box) != box_shape(grid.box(index)):
                    cut.append((index, part, box))
                    continue
                self._forget([(name, index)])
                if inner is None:
                    whole.append(Write(source[box], spec, index))
                elif not whole:  # all of them are one box, which starts here
                    whole.append(Write(source[inner], spec, index))
            edges = edges_of(source, inner, spec, call) if inner else []
            self._write(whole + [edge.write for edge in edges], EdgeSink(edges, self.editor), call)
            source = with_edges(source, edges, call)
            for index, part, box in cut:
                self._patch(spec, index, part, source[box], call)

    @contextmanager
    def looking(self) -> Iterator["Hdf5Editor"]:
        with self._busy(), self.editor.editing():
            yield self.editor

    def read(self, name: str, index: int, part: Selection, out: np.ndarray) -> StoredArray | None:
        """Part of one chunk. If that takes decoding, returns a copy for the caller to read."""
        with self._busy():
            return self._read(name, index, part, out)

    def stored_chunk(self, name: str, index: int) -> tuple[bytes, int] | None:
        """None if it is changed in memory, or was never written."""
        with self.looking():
            return None if (name, index) in self._dirty else self.editor.stored_chunk(name, index)

    def check_idle(self) -> None:
        if self._is_busy:
            raise GpuarrError(
                f"{self.path} was used in the middle of another call on it, as by a signal "
                "handler: set a flag there, and use the file from the main loop"
            )

    def _read(self, name: str, index: int, part: Selection, out: np.ndarray) -> StoredArray | None:
        if (name, index) in self._dirty:
            origin = self.editor.spec(name).grid.origin(index)
            out[...] = take(self._dirty[name, index], origin, part)
            return None
        with self.editor.editing():
            stored = self.editor.stored(name, index)
        if stored is None:
            out[...] = np.zeros((), out.dtype)
        return stored

    def commit(self, attrs: dict[str, Any], call: Call) -> None:
        """Call it with interrupts deferred."""
        with self._busy():
            with self.editor.editing():
                self._write_dirty(call)
                self._write(self._zeros(), self.editor, call)
            interrupts.check()
            self.editor.finish(attrs)
        self.changed = False

    def drop(self) -> None:
        self._forget(list(self._dirty))

    def _changing(self) -> AbstractContextManager[object]:
        self.changed = True
        return self.looking()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self.check_idle()
        with interrupts.deferred():
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def _as_source(self, source: Memory) -> Memory:
        """It may be one of these arrays, which can safely be read between a change's jobs."""
        if not isinstance(source, LazyArray) or source.on_workers:
            return source

        def read(box: Box, out: np.ndarray) -> None:
            try:
                self._is_busy = False
                source.read_box(box, out)
            finally:
                self._is_busy = True

        return replace(source, read_box=read)

    def _patch(
        self, spec: ArraySpec, index: int, part: Selection, values: Memory, call: Call
    ) -> None:
        interrupts.check()
        name = spec.name
        chunk = self._dirty.get((name, index))
        if chunk is None:
            box = spec.grid.box(index)
            chunk = np.empty(box_shape(box), bits_dtype(spec.dtype))
            if stored := self._read(name, index, from_box(box), chunk):
                stored.read(from_box(box), chunk)
            self._dirty[name, index] = chunk
            self._dirty_bytes += chunk.nbytes
        bits = encoder.as_stored(spec, to_host(values, call).view(chunk.dtype))
        chunk[within(spec.grid.origin(index), part)] = bits
        if self._dirty_bytes > _MOST_DIRTY_BYTES or len(self._dirty) >= _WRITES_AT_ONCE:
            self._write_dirty(call)

    def _write_dirty(self, call: Call) -> None:
        writes = []
        for (name, index), bits in sorted(self._dirty.items()):
            spec = self.editor.spec(name)
            writes.append(Write(HostArray(bits, spec.dtype), spec, index))
        write_all(writes, self.editor, call)
        self._forget(list(self._dirty))

    def _forget(self, keys: list[tuple[str, int]]) -> None:
        self._dirty_bytes -= sum(self._dirty.pop(key).nbytes for key in keys if key in self._dirty)

    def _zeros(self) -> Iterator[Write]:
        """For the chunks that were never written. A missing chunk always means damage."""
        for spec, indices in self.editor.unwritten():
            grid = spec.grid
            shape = tuple(map(min, grid.chunks, grid.shape))
            zeros = np.zeros(shape if len(indices) else 0, bits_dtype(spec.dtype))
            for index in map(int, indices):
                part = zeros[tuple(map(slice, box_shape(grid.box(index))))]
                yield Write(HostArray(part, spec.dtype), spec, index)

    def _write(self, writes: Iterable[Write], sink: ChunkSink, call: Call) -> None:
        writes = iter(writes)
        while some := list(itertools.islice(writes, _WRITES_AT_ONCE)):
            write_all(some, sink, call)


def _by_chunk(selection: Selection, grid: Grid) -> Iterator[tuple[int, Selection, Box]]:
    for part, box in Pieces(selection, grid.chunks).cut(1):
        yield grid.index_of(tuple(int(positions[0]) for positions in part)), part, box


def _whole_chunks(selection: Selection, grid: Grid) -> Box | None:
    """The box of the chunks that an unbroken selection covers, among its own positions."""
    if not all(map(is_unbroken, selection)):
        return None
    box = []
    for positions, extent, size in zip(selection, grid.chunks, grid.shape, strict=True):
        start, stop = int(positions[0]), int(positions[-1]) + 1
        end = stop if stop == size else stop - stop % extent
        box.append(slice(-start % extent, end - start))
    return tuple(box)


class Draft(StoredArray):
    """A dense array as the edits so far have left it.

    A later edit may move a chunk, so its bytes are copied under the file's lock and then decoded.
    """

    sequential = True  # a worker would wait for that lock, or h5py's, while the caller holds it

    def __init__(self, path: str, name: str, edits: Edits, guard: Guard) -> None:
        spec = edits.editor.spec(name)
        super().__init__(path, name, spec.shape, spec.dtype, spec.chunks)
        self._edits, self._guard, self._spec = edits, guard, spec
        self.in_other_files = engine_choice.has_kernels(spec)  # so that a GPU asks `split`
        self.is_gone = False

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        for index, part, box in _by_chunk(selection, self.grid):
            interrupts.check()
            with self._guard():
                self.check_is_there()
                stored = self._edits.read(self.name, index, part, out[box])
            if stored is not None:
                stored.read(part, out[box])

    def split(self, selection: Selection) -> Iterator[tuple[StoredArray, Selection, Box]]:
        """Copies of the stored chunks, where the selection is worth them, and the rest as it is."""
        grid, shape = self.grid, selection_shape(selection)
        touched = min(Pieces(selection, grid.chunks).chunk_count * grid.chunk_bytes, self.raw_bytes)
        least = max(touched // 2, _INDEX_BYTES * grid.count)
        if not self.in_other_files or math.prod(shape) * grid.item_bytes < least:
            yield ArrayView(self), selection, tuple(slice(0, length) for length in shape)
            return
        for found, _ in grouped(self._stored_chunks(selection), _COPIED_BYTES, _WRITES_AT_ONCE):
            chunks = {index: chunk for index, chunk, *_ in found if chunk}
            stored = hold_in_memory(self.path, self._spec, chunks, True)
            for _, chunk, part, box in found:
                yield stored if chunk else ArrayView(self), part, box

    def _stored_chunks(self, selection: Selection) -> Iterator[tuple[Any, int]]:
        for index, part, box in _by_chunk(selection, self.grid):
            with self._guard():
                self.check_is_there()
                chunk = self._edits.stored_chunk(self.name, index)
            yield (index, chunk, part, box), len(chunk[0]) if chunk else 0

    def check_is_there(self) -> None:
        if self.is_gone:
            raise ValueError(
                f"{self.name!r} in {self.path} was deleted or replaced: take it from the file again"
            )
