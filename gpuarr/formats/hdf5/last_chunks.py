"""Arrays whose last chunks are not full, and so may be moved by a Writer's next commit.

HDF5 then reuses their space. So these chunks are always read with their checksums, and if that
fails they are looked up again and copied out of harm's way. Every later version of a chunk
starts with the same rows.
"""

import os
import tempfile
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from gpuarr import _native
from gpuarr.codecs.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats.checked import Blosc2Array, CheckedArray, ChunkIndex, DeflateArray
from gpuarr.formats.files import OpenFile
from gpuarr.formats.frames import Hdf5Framing

FetchChunks = Callable[[], dict[int, bytes]]  # the stored bytes of `unfilled_chunks`, by index


def unfilled_chunks(spec: ArraySpec) -> range:
    grid = spec.grid
    return range(grid.shape[0] // grid.chunks[0] * grid.index_strides[0], grid.count)


def open_chunked(
    file: OpenFile, spec: ArraySpec, index: ChunkIndex, verify: bool, fetch: FetchChunks
) -> CheckedArray:
    if not unfilled_chunks(spec):
        return _plain_type(spec)(file, spec, index, verify)
    array = (_OpenEndedDeflate if spec.encoding == "deflate" else _OpenEndedBlosc2)(
        file, spec, index, verify
    )
    array.fetch = fetch
    return array


def hold_in_memory(
    path: str, spec: ArraySpec, chunks: Iterable[tuple[int, bytes]], verify: bool
) -> CheckedArray:
    """An array of which only these chunks can be read."""
    file = OpenFile(path, _scratch_descriptor())
    offsets, sizes = np.full(spec.grid.count, -1, np.int64), np.zeros(spec.grid.count, np.int64)
    for index, stored in chunks:
        offsets[index], sizes[index] = file.size(), len(stored)
        file.write_at(file.size(), stored)
    return _plain_type(spec)(file, spec, ChunkIndex(offsets, sizes, Hdf5Framing(spec)), verify)


def _plain_type(spec: ArraySpec) -> type[CheckedArray]:
    return DeflateArray if spec.encoding == "deflate" else Blosc2Array


def _scratch_descriptor() -> int:
    """The native reader takes its chunks from a descriptor."""
    try:
        return os.memfd_create("gpuarr")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


class _OpenEnded(CheckedArray):
    fetch: FetchChunks
    _copy: CheckedArray | None = None

    @cached_property
    def _first_unfilled(self) -> int:
        return unfilled_chunks(self.spec).start

    def _copied(self) -> CheckedArray:
        if self._copy is None:
            self._copy = hold_in_memory(self.path, self.spec, self.fetch().items(), self.verify)
        return self._copy

    def verify_chunk(self, index: int) -> None:
        try:
            super().verify_chunk(index)
        except CorruptFileError:
            if index < self._first_unfilled:
                raise
            self._copied().verify_chunk(index)


class _OpenEndedBlosc2(_OpenEnded, Blosc2Array):
    @cached_property
    def _strict(self) -> Blosc2Array:
        return Blosc2Array(self.file, self.spec, self.index, True)

    def read_ranges(self, ranges: np.ndarray, out: np.ndarray, zeroed: bool = False) -> None:
        border = self._first_unfilled * self.grid.chunk_bytes
        try:
            if self.verify or (ranges[:, 0] + ranges[:, 1] <= border).all():
                super().read_ranges(ranges, out, zeroed)
            else:
                self._strict.read_ranges(ranges, out, zeroed)
        except CorruptFileError:
            starts, sizes, targets = ranges.T
            before = np.clip(border - starts, 0, sizes)
            full = np.stack([starts, before, targets], axis=1)[before > 0]
            rest = np.stack([starts + before, sizes - before, targets + before], axis=1)
            super().read_ranges(full, out)
            if (before < sizes).any():
                self._copied_blosc2().read_ranges(rest[before < sizes], out)

    def head(self, index: int) -> _native.Head:
        if index < self._first_unfilled:
            return super().head(index)
        try:
            return self._strict.head(index)
        except CorruptFileError:
            return self._copied_blosc2().head(index)

    def read_stored(self, index: int, out: np.ndarray) -> bool:
        # A caller that checks nothing could not tell if the chunk had moved.
        return (self.verify or index < self._first_unfilled) and super().read_stored(index, out)

    def _copied_blosc2(self) -> Blosc2Array:
        copy = self._copied()
        assert isinstance(copy, Blosc2Array)
        return copy


class _OpenEndedDeflate(_OpenEnded, DeflateArray):
    def decode_chunk(self, index: int) -> np.ndarray:
        if index < self._first_unfilled:
            return super().decode_chunk(index)
        try:
            return DeflateArray(self.file, self.spec, self.index, True).decode_chunk(index)
        except CorruptFileError:
            copy = self._copied()
        assert isinstance(copy, DeflateArray)
        return copy.decode_chunk(index)
