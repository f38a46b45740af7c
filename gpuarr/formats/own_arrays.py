"""Reading gpuarr's own chunks, which carry checksums, from either format."""

import collections
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuarr import _native
from gpuarr.caching import cached_property
from gpuarr.engines.cpu import deflate, stock
from gpuarr.engines.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats import frames
from gpuarr.formats.arrays import InMemoryArray, StoredArray, Task, WholeChunkArray
from gpuarr.formats.chunk_fetching import ChunkFetcher
from gpuarr.formats.chunk_parts import chunks_touched, touched_by, touched_by_ranges
from gpuarr.formats.manifest import damaged_metadata, needs_upgrade
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import CHUNK_BYTES, Box, Shape
from gpuarr.layout.selection import (
    Pieces,
    Selection,
    byte_ranges,
    is_unbroken,
    selection_shape,
    widen,
)
from gpuarr.storage.read_ahead import FileRange
from gpuarr.storage.source import ByteSource

Chunks = dict[int, tuple[bytes, int]]  # by index: the stored bytes, and their salt


class Origin(Protocol):
    """The commit that a reader opened. Later ones may move chunks, or rewrite them."""

    def refetch(self, file: ByteSource, specs: Sequence[ArraySpec]) -> dict[str, Chunks]:
        """The chunks that are not full, from wherever a Writer has since moved them."""

    def check_unchanged(self, file: ByteSource) -> None:
        """Raise if an edit explains what looks like damage."""


class ChunkIndex(NamedTuple):
    """Where each chunk lies in the file; the offset of a missing one is -1."""

    offsets: np.ndarray
    # Only in HDF5, where `offsets` and `sizes` take in the framing.
    sizes: np.ndarray | None = None
    framing: _native.Framing = frames.NO_FRAMING
    origin: Origin | None = None
    salts: np.ndarray | None = None  # as uint32, unless every chunk has the array's


def scalar_checksum(spec: ArraySpec, value: np.ndarray) -> int:
    return _native.crc32c(value) ^ _native.position_key(spec.salt, 0, 0)


def open_scalar(path: str, spec: ArraySpec, value: np.ndarray, verify: bool) -> StoredArray:
    if verify and scalar_checksum(spec, value) != spec.checksum:
        raise damaged_metadata(path, f"the value of {spec.name!r} does not match its checksum")
    return InMemoryArray(path, spec.name, value.view(spec.dtype).reshape(()))


class CheckedArray(StoredArray):
    # Only under verify=False: the array as a stock reader sees it, for chunks that one rewrote.
    stand_in: Callable[[], StoredArray] | None = None

    def __init__(self, file: ByteSource, spec: ArraySpec, index: ChunkIndex, verify: bool) -> None:
        self.path, self.name, self.shape, self.dtype = file.path, spec.name, spec.shape, spec.dtype
        self.chunks, self.grid = spec.chunks if spec.shape else None, spec.grid
        self.file, self.spec, self.index, self.verify = file, spec, index, verify
        self.is_remote = file.is_remote

    @property
    def read_unit(self) -> Shape:
        return self.spec.blocks

    def damage(self, index: int, what: str) -> CorruptFileError:
        if self.index.origin is not None:
            self.index.origin.check_unchanged(self.file)
        return super().damage(index, what)

    def fall_back_on(self, open_stock: Callable[[], StoredArray]) -> None:
        path, name, shape, dtype = self.path, self.name, self.shape, self.dtype

        @cache
        def stand_in() -> StoredArray:
            found = open_stock()
            # A Writer may have added rows since.
            if (found.dtype, found.shape[1:]) != (dtype, shape[1:]) or found.shape < shape:
                raise CorruptFileError(
                    f"{name!r} in {path} changed after it was opened: open it again"
                )
            return found

        self.stand_in = stand_in

    @abstractmethod
    def read_as_saved(self, selection: Selection, out: np.ndarray, zeroed: bool) -> None: ...

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        try:
            self.read_as_saved(selection, out, zeroed)
        except CorruptFileError as damage:
            if self.stand_in is None:
                raise
            try:
                self.stand_in().read(selection, out)
            except CorruptFileError as also:
                raise CorruptFileError(*damage.args) from also  # the first one names the rows

    def verify_chunk(self, index: int) -> None:
        super().verify_chunk(index)
        framing = self.index.framing
        if framing.room and not frames.is_intact(framing, self._framed_bytes(index)):
            raise self.damage(index, "the values are intact, but not the framing for other readers")

    def details(self) -> dict[str, Any]:
        compression = self.spec.compression
        details = {"checksums": True, **vars(compression), "blocks": list(self.spec.blocks)}
        if self.index.sizes is not None:
            details["stored_bytes"] = int(self.index.sizes.sum())
        return details

    def _framed_bytes(self, index: int) -> bytes:
        assert self.index.sizes is not None
        offset, size = int(self.index.offsets[index]), int(self.index.sizes[index])
        if offset < 0 or offset + size > self.file.size():
            raise self.damage(index, "the chunk is missing")
        return self.file.read_at(offset, size)

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _native.Damage as error:
            raise self.damage(*error.args) from None
        except _native.NewerSubset as error:
            raise needs_upgrade(self.path, f"version {error.args[0]} of the zstd subset") from None
        except OSError as error:
            error.filename = self.path
            raise


class Blosc2Array(CheckedArray):
    """Reads, checks and decodes only the blocks that a selection touches."""

    def __init__(self, file: ByteSource, spec: ArraySpec, index: ChunkIndex, verify: bool) -> None:
        super().__init__(file, spec, index, verify)
        # Of the bare Blosc2 chunks. A missing one's stays negative.
        self.addresses = index.offsets + (index.offsets >= 0) * index.framing.headroom
        self._reader = None
        if file.descriptor is not None:
            self._reader = _native.Reader(
                spec.layout, spec.salt, file.descriptor, self.addresses, verify, salts=index.salts
            )

    @cached_property
    def spans(self) -> np.ndarray:
        """For each chunk, how many bytes from its address on are sure to hold it."""
        if self.index.sizes is not None:
            spans = self.index.sizes - self.index.framing.room
        else:
            rising = np.append(np.sort(self.addresses), self.file.size())
            spans = rising[np.searchsorted(rising[:-1], self.addresses, "right")] - self.addresses
        return np.where(self.addresses < 0, 0, np.clip(spans, 0, self.spec.layout.capacity))

    def task(self, selection: Selection, out: np.ndarray, zeroed: bool) -> Task | None:
        grid, rows = self.grid, selection[0]
        if self._reader is None:
            return None
        if not grid.linear and all(map(is_unbroken, selection)):
            firsts = (int(positions[0]) for positions in selection)
            box = zip(firsts, grid.chunks, self.spec.blocks, grid.index_strides, strict=True)
            return self._reader, list(box), out, zeroed
        if not out.flags.c_contiguous:
            return None
        in_rows = grid.chunks[1:] == grid.shape[1:] == out.shape[1:]
        if in_rows and type(rows) is range and rows.step == 1:
            return self._reader, rows.start * grid.byte_strides[0], out, zeroed
        if not grid.linear or widen(grid, selection):
            return None
        return self._reader, byte_ranges(grid, selection), out, zeroed

    def read_as_saved(self, selection: Selection, out: np.ndarray, zeroed: bool) -> None:
        task = None if self.grid.linear else self.task(selection, out, zeroed)
        if task is not None:
            # The slower way below can find a chunk that a Writer has moved.
            with self.naming_damage(), suppress(_native.Damage):
                _native.decode_batch([task], stock.decompress_into)
                return
            zeroed = False
        widened = widen(self.grid, selection)
        # Widening across chunks could take in one that is not wanted, and may be damaged.
        by_chunk = widened or not self.grid.linear
        if by_chunk and (pieces := Pieces(selection, self.grid.chunks)).chunk_count > 1:
            for part, box in pieces.cut(1):
                self.read(part, out[box], zeroed)
        elif widened and (parts := self._in_blocks(selection, widened[0])):
            for part, box in parts:
                self.read(part, out[box], zeroed)
        elif widened:
            wider, wanted = widened
            block = np.empty(selection_shape(wider), out.dtype)
            self.read(wider, block)
            out[...] = block[wanted]
        elif out.flags.c_contiguous:
            self.read_ranges(byte_ranges(self.grid, selection), out, zeroed)
        else:
            block = np.empty(out.shape, out.dtype)
            self.read(selection, block)
            _native.copy(block, out)

    def read_ranges(self, ranges: np.ndarray, out: np.ndarray, zeroed: bool = False) -> None:
        """Ranges as `byte_ranges` gives them, in any order. Each block is decoded once."""
        with self.naming_damage():
            reader = self._reader or self._fetch(ranges)
            _native.decode_batch([(reader, ranges, out, zeroed)], stock.decompress_into)

    def head(self, index: int) -> _native.Head:
        with self.naming_damage():
            if self._reader is not None:
                return self._reader.head(index)
            stored = self._fetcher.heads([index]).get(index, b"")
            return self._reader_of(np.array([index]), stored, np.zeros(1, np.int64)).head(index)

    def stays_put(self, indices: np.ndarray) -> np.ndarray:
        """For each chunk, whether a decoder that follows `verify` can trust its address."""
        return self.spans[indices] > 0

    def _in_blocks(self, selection: Selection, wider: Selection) -> list[tuple[Selection, Box]]:
        """Parts to widen one at a time, if the whole would take more than a usual chunk."""
        if math.prod(selection_shape(wider)) * self.dtype.itemsize <= CHUNK_BYTES:
            return []
        most = max(1, CHUNK_BYTES // self.spec.layout.block_bytes)
        parts = list(Pieces(selection, self.spec.blocks).cut(most))
        return parts if len(parts) > 1 else []

    def file_ranges(self, selection: Selection) -> Iterator[FileRange]:
        touched = touched_by(self.grid, selection, self.spec.layout.block_bytes)
        before, room = self.index.framing.headroom, self.index.framing.room
        for start, stop in self._fetcher.file_ranges(touched, before, room - before):
            yield self.file, start, stop

    @cached_property
    def _fetcher(self) -> ChunkFetcher:
        """For a source that native code cannot read itself."""
        return ChunkFetcher(self.file, self.spec, self.addresses, self.spans)

    def _fetch(self, ranges: np.ndarray) -> _native.Reader:
        touched = touched_by_ranges(self.grid, ranges, self.spec.layout.block_bytes)
        return self._reader_of(*self._fetcher.fetch(touched))

    def _reader_of(self, indices: np.ndarray, stored: Any, places: np.ndarray) -> _native.Reader:
        places[self.addresses[indices] < 0] = -1
        salts = None if self.index.salts is None else self.index.salts[indices]
        return _native.Reader(
            self.spec.layout, self.spec.salt, stored, places, self.verify, indices, salts
        )

    def details(self) -> dict[str, Any]:
        if self.is_remote:
            self._fetcher.heads(range(self.grid.count))  # together
        heads = [self.head(index) for index in range(self.grid.count)]
        recipes = collections.Counter(
            head.coding.recipe.name + ("+bytedelta" if head.coding.delta else "") for head in heads
        )
        stored_bytes = sum(head.stored_bytes for head in heads)
        return {"stored_bytes": stored_bytes, **super().details(), "recipes": dict(recipes)}


class DeflateArray(CheckedArray, WholeChunkArray):
    def read_as_saved(self, selection: Selection, out: np.ndarray, zeroed: bool) -> None:
        WholeChunkArray.read(self, selection, out)

    def file_ranges(self, selection: Selection) -> Iterator[FileRange]:
        assert self.index.sizes is not None
        for index in chunks_touched(self.grid, selection).tolist():
            start = int(self.index.offsets[index])
            yield self.file, start, start + int(self.index.sizes[index])

    def decode_chunk(self, index: int) -> np.ndarray:
        with self.naming_damage():
            stored = self._framed_bytes(index)[: -self.index.framing.room]
            salt = self.spec.salt if self.index.salts is None else int(self.index.salts[index])
            data = deflate.decode(self.spec.copy(self.name, salt), index, stored, self.verify)
        return data.view(bits_dtype(self.dtype)).reshape(self.grid.chunks)
