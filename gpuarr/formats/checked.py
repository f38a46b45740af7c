"""Reading gpuarr's own chunks, which carry checksums, from either format."""

import collections
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr import _native
from gpuarr.codecs import deflate, stock
from gpuarr.codecs.spec import ArraySpec
from gpuarr.errors import CorruptFileError
from gpuarr.formats.files import OpenFile
from gpuarr.formats.frames import Hdf5Framing
from gpuarr.formats.manifest import needs_upgrade
from gpuarr.formats.stored import StoredArray, WholeChunkArray
from gpuarr.layout.dtypes import as_bytes, bits_dtype
from gpuarr.layout.selection import Pieces, Selection, byte_ranges, selection_shape, widen


@dataclass(frozen=True)
class ChunkIndex:
    """Where each chunk lies in the file; the offset of a missing one is -1."""

    offsets: np.ndarray
    # Only in HDF5, where `offsets` and `sizes` take in the framing.
    sizes: np.ndarray | None = None
    framing: Hdf5Framing | None = None


class CheckedArray(StoredArray):
    # Only under verify=False: the array as a stock reader sees it, for chunks that one rewrote.
    stand_in: Callable[[], StoredArray] | None = None

    def __init__(self, file: OpenFile, spec: ArraySpec, index: ChunkIndex, verify: bool) -> None:
        super().__init__(file.path, spec.name, spec.shape, spec.dtype, spec.chunks)
        self.file, self.spec, self.index, self.verify = file, spec, index, verify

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
        if self.index.framing and not self.index.framing.is_intact(self._framed_bytes(index)):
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

    def __init__(self, file: OpenFile, spec: ArraySpec, index: ChunkIndex, verify: bool) -> None:
        super().__init__(file, spec, index, verify)
        headroom = index.framing.headroom if index.framing else 0
        # Of the bare Blosc2 chunks.
        self.addresses = np.where(index.offsets < 0, -1, index.offsets + headroom)
        self._reader = _native.Reader(
            spec.layout, spec.salt, file.descriptor, self.addresses, verify
        )

    def read_as_saved(self, selection: Selection, out: np.ndarray, zeroed: bool) -> None:
        widened = widen(self.grid, selection)
        # Widening across chunks could take in one that is not wanted, and may be damaged.
        by_chunk = widened or not self.grid.linear
        if by_chunk and (pieces := Pieces(selection, self.grid.chunks)).chunk_count > 1:
            for part, box in pieces.cut(1):
                self.read(part, out[box], zeroed)
        elif widened:
            wider, wanted = widened
            block = np.empty(selection_shape(wider), out.dtype)
            self.read(wider, block)
            out[...] = block[wanted]
        elif out.flags.c_contiguous:
            self.read_ranges(byte_ranges(self.grid, selection), as_bytes(out), zeroed)
        else:
            block = np.empty(out.shape, out.dtype)
            self.read(selection, block)
            out[...] = block

    def read_ranges(self, ranges: np.ndarray, out: np.ndarray, zeroed: bool = False) -> None:
        """Ranges as `byte_ranges` gives them, in any order. Each block is decoded once."""
        with self.naming_damage():
            self._reader.read(ranges, out, zeroed, stock.decompress_into)

    def head(self, index: int) -> _native.Head:
        with self.naming_damage():
            return self._reader.head(index)

    def read_stored(self, index: int, out: np.ndarray) -> bool:
        """Fill `out` with the start of a chunk's stored bytes, unchecked. False if too few came."""
        with self.naming_damage():
            return os.preadv(self.file.descriptor, [out.data], self.addresses[index]) == len(out)

    def details(self) -> dict[str, Any]:
        heads = [self.head(index) for index in range(self.grid.count)]
        recipes = collections.Counter(
            head.coding.recipe.name + "+bytedelta" * head.coding.delta for head in heads
        )
        stored_bytes = sum(head.stored_bytes for head in heads)
        return {"stored_bytes": stored_bytes, **super().details(), "recipes": dict(recipes)}


class DeflateArray(CheckedArray, WholeChunkArray):
    def read_as_saved(self, selection: Selection, out: np.ndarray, zeroed: bool) -> None:
        WholeChunkArray.read(self, selection, out)

    def decode_chunk(self, index: int) -> np.ndarray:
        assert self.index.framing is not None
        with self.naming_damage():
            stored = self._framed_bytes(index)[: -self.index.framing.tailroom]
            data = deflate.decode(self.spec, index, stored, self.verify)
        return data.view(bits_dtype(self.dtype)).reshape(self.grid.chunks)
