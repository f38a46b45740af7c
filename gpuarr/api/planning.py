"""From the values that a user gives to the dense parts that a new file holds."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuarr.api.arrays import Array
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.dims import with_dims
from gpuarr.changing import rows
from gpuarr.devices import intake, sparse_matrices
from gpuarr.devices.host import HostArray
from gpuarr.devices.memory import LazyArray, Memory, as_one_row, nbytes_of, rows_of
from gpuarr.engines.spec import ArraySpec, Compression, new_salt, plan_array
from gpuarr.formats.arrays import StoredArray, fetching_ahead
from gpuarr.formats.labels import Labels, coordinates, never_rounded
from gpuarr.formats.manifest import TREE_NAME, Manifest, check_attrs, check_dims, ragged_parts
from gpuarr.formats.registry import Format
from gpuarr.formats.sparse_spec import SparseSpec, sparse_parts
from gpuarr.formats.writing import Builder
from gpuarr.kinds.characters import Text, stored_labels
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.ragged import StoredRagged
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.kinds.variable_length import without_objects
from gpuarr.layout.dtypes import bits_dtype, check_storable
from gpuarr.layout.grid import (
    BLOCK_BYTES,
    BOX_PARTS,
    CHUNK_BYTES,
    Box,
    Grid,
    Shape,
    box_shape,
    is_volume,
    slabs,
    trim_to_blocks,
)
from gpuarr.layout.selection import everything, from_box
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.write import BAND_BYTES, write_all
from gpuarr.reading.sparse import check_no_duplicates, check_parts
from gpuarr.storage.local import LocalFile
from gpuarr.storage.parallel import ParallelWriter

# Small arrays share this much room to grow in, since a stock reader decodes all of a chunk.
_SPARE_BYTES = 1 << 20
_LEAST_CHUNK_BYTES = 1 << 10


class Contents:
    def __init__(self, text_as_characters: bool = True) -> None:
        self._text_as_characters = text_as_characters  # which only a new file can declare
        self.names: list[str] = []
        self.parts: dict[str, Memory] = {}
        self.ragged: dict[str, str] = {}
        self.sparse: dict[str, SparseSpec] = {}
        self.labels: dict[str, Labels] = {}
        self.xarray: Mapping[str, Any] = {}  # as in the manifest
        self.text: dict[str, int] = {}  # the length of the text in each part that is characters
        self._stored: list[StoredArray] = []

    @property
    def raw_bytes(self) -> int:
        return sum(map(nbytes_of, self.parts.values()))

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, Array):
            self.add_stored(name, value._stored(), value.shape[:1])
            return
        self.names.append(name)
        if type(value) is not np.ndarray and sparse_matrices.is_sparse(value):
            *facts, parts = sparse_matrices.take_apart(value)
            self._add_sparse(name, SparseSpec.parse(*facts), list(map(intake.readable, parts)))
            return
        if intake.is_a(value, "h5py.Dataset") and value.dtype.hasobject:
            value = np.asarray(value)
        if type(value) is np.ndarray and value.dtype.kind in "OT":
            value = _without_objects(value)
        if isinstance(value, list | tuple) and _is_ragged(value):
            batch = rows.take_ragged(value)
            assert batch.lengths is not None
            offsets = np.concatenate([[0], np.cumsum(batch.lengths)]).astype("<i8")
            self._add_ragged(name, batch.row_type.kind, batch.values(), HostArray.of(offsets))
        else:
            self.parts[name] = intake.streamed(value) or intake.readable(value)

    def add_memory(self, name: str, memory: Memory) -> None:
        self.names.append(name)
        self.parts[name] = memory

    def add_stored(self, name: str, array: AnyArray, length: Shape = ()) -> None:
        """`length` holds a number of rows, to leave out any that were appended since."""
        self.names.append(name)
        if isinstance(array, Text) and self._text_as_characters:
            self.text[name], array = array.length, array.characters
        if isinstance(array, StoredSparse):
            self._add_sparse(name, array.spec, list(map(self._lazy, array.parts)))
            return
        if array.row_kind == "dense" and array.dtype.hasobject:
            array = without_objects(array.values)
        values = self._lazy(array.values)
        if isinstance(array, StoredRagged):
            (count,) = length or array.shape
            end = int(array.spans([count - 1])[1][0]) if count else 0
            offsets = rows_of(self._lazy(array.offsets), 0, count + 1)
            self._add_ragged(name, array.row_kind, rows_of(values, 0, end), offsets)
        else:
            self.parts[name] = rows_of(values, 0, *length) if length else values

    def label(self, name: str, dims: Any, attrs: Any, xarray: Mapping[str, Any] = {}) -> None:
        """Give an array that was added its `Labels`. `dims` and `attrs` may be None."""
        dims = check_dims(dims, len(self.shape_of(name)), name)
        self.labels[name] = Labels(dims, check_attrs(attrs), xarray)
        if name in self.text:
            shape = self.parts[name].shape
            self.labels[name] = stored_labels(self.labels[name], shape, self.text[name])
        if not self.labels[name]:
            del self.labels[name]

    def shape_of(self, name: str) -> Shape:
        if name in self.ragged:
            return (self.parts[ragged_parts(name)[1]].shape[0] - 1,)
        if name in self.text:
            return self.parts[name].shape[:-1]
        return self.sparse[name].shape if name in self.sparse else self.parts[name].shape

    def name_axes(self, dims: Any) -> None:
        """With the user's `dims=`, which overrides those that the arrays brought."""
        if dims is not None:
            shapes = {name: self.shape_of(name) for name in self.names}
            # The axis of a text's characters is not the user's to name.
            inner = {name: self.labels[name] for name in self.text}
            for name, labels in inner.items():
                self.labels[name] = labels._replace(dims=labels.dims and labels.dims[:-1])
            self.labels = with_dims(self.labels, shapes, dims)
            for name in inner:
                self.label(name, *self.labels[name])

    def plan(
        self,
        format: Format,
        how: Compression | CompressionOptions,
        chunks: Any,
        lone: bool,
        attrs: dict[str, Any],
    ) -> Manifest:
        options = CompressionOptions(how) if isinstance(how, Compression) else how
        check_chunk_names(self.names, chunks)
        wholes, axes = self.ragged.keys() | self.sparse.keys(), self._coordinates(attrs)
        if is_lossy := options.is_lossy:
            options.check_names([name for name in self.names if name != TREE_NAME])
            never = never_rounded(self.labels, self.names, attrs, options.has_abs_error)
        given = chunks if isinstance(chunks, Mapping) else {}
        given = {ragged_parts(n)[0] if n in self.ragged else n: c for n, c in given.items()}
        given |= {part: given.get(n) for n in self.sparse for part in sparse_parts(n)[:2]}
        least = min(BLOCK_BYTES, max(_SPARE_BYTES // (len(self.parts) or 1), _LEAST_CHUNK_BYTES))
        specs: list[ArraySpec] = []
        alike: dict[object, ArraySpec] = {}
        planned: dict[str, Compression] = {}
        for name, source in self.parts.items():
            shape, dtype, wanted = source.shape, source.dtype, given.get(name)
            whole = name.rpartition("/")[0]
            if whole not in wholes:
                whole = name
                if not isinstance(chunks, Mapping) and name != TREE_NAME and name not in axes:
                    wanted = chunks
            if name in self.text and isinstance(wanted, tuple | list):
                wanted = (*wanted, None) if len(shape) > 1 else None
            # Nobody reads planes across a checkpoint's weights, or across ragged rows.
            box_step = None if TREE_NAME in self.parts or whole in wholes else 1
            if wanted is None and isinstance(source, LazyArray):
                wanted = _chunks_to_read_once(source)
                box_step = box_step and _depth_to_read_once(source)
            own = options.common
            if is_lossy:
                # An optimizer counts its steps in a float.
                is_counter = TREE_NAME in self.parts and math.prod(shape) == 1
                own = options.of(whole, is_counter or whole in axes or whole in never)
            # Equal dtypes can differ in a record's alignment, so only the very same one counts.
            key = shape, id(dtype), repr(wanted), box_step, own.keep_bits, own.abs_error
            if key in alike:
                specs.append(alike[key].copy(name, new_salt()))
            else:
                encoding = format.encoding(shape, own)
                alike[key] = plan_array(name, shape, dtype, encoding, own, wanted, least, box_step)
                specs.append(alike[key])
            planned.setdefault(whole, specs[-1].compression)  # its values are its first part
        if is_lossy:
            options.check_applied(planned, never)
            for name in self.sparse:
                if planned[name].abs_error is not None:
                    check_no_duplicates(name, [self.parts[part] for part in sparse_parts(name)])
        return Manifest(
            tuple(specs),
            lone,
            attrs,
            ragged=self.ragged,
            sparse=self.sparse,
            labels=self.labels,
            xarray={**self.xarray, "has_text": True} if self.text else self.xarray,
        )

    def _coordinates(self, attrs: dict[str, Any]) -> set[str]:
        if not self.labels and "coordinates" not in attrs:
            return set()
        return coordinates(self.labels, {name: self.shape_of(name) for name in self.names}, attrs)

    def write(self, file: LocalFile, format: Format, manifest: Manifest, call: Call) -> None:
        with self.reading(), ParallelWriter(file, call.workers) as storage:
            call.bytes_being_written = storage.bytes_in_use
            builder = format.build(storage, manifest)
            self._write_parts(manifest, builder, call)
            builder.finish()

    def _write_parts(self, manifest: Manifest, builder: Builder, call: Call) -> None:
        sources = (part if part.shape else as_one_row(part) for part in self.parts.values())
        write_all(map(Write, sources, manifest.arrays), builder, call)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Around the one pass over the parts."""
        stored, self._stored = self._stored, []
        return fetching_ahead((array, everything(array.grid.shape)) for array in stored)

    def _lazy(self, array: StoredArray) -> Memory:
        self._stored.append(array.for_a_pass_by_rows())
        return lazy(self._stored[-1])

    def _add_sparse(self, name: str, spec: SparseSpec, parts: list[Memory]) -> None:
        check_parts(spec, parts)
        self.sparse[name] = spec
        self.parts.update(zip(sparse_parts(name), parts, strict=True))

    def _add_ragged(self, name: str, kind: str, *parts: Memory) -> None:
        self.ragged[name] = kind
        self.parts.update(zip(ragged_parts(name), parts, strict=True))


def lazy(array: StoredArray) -> Memory:
    check_storable(array.dtype)

    def read(box: Box, out: np.ndarray) -> None:
        array.read(from_box(box), out)

    if not array.shape:
        value = np.empty(1, bits_dtype(array.dtype))
        read((slice(0, 1),), value)
        return HostArray(value.reshape(()), array.dtype)
    if array.raw_bytes:
        array.prepare(everything(array.shape))
    memory = LazyArray(array.shape, array.dtype, read, array.read_unit, False)
    in_turn = array.sequential or memory.working_bytes > BAND_BYTES
    return replace(memory, on_workers=not in_turn)


def _chunks_to_read_once(source: LazyArray) -> Shape | None:
    """Where rows cut across the source's chunks, each of those would be decoded many times."""
    if source.read_unit is None or 0 in source.shape:
        return None
    grid = Grid(
        source.shape, tuple(map(min, source.read_unit, source.shape)), source.dtype.itemsize
    )
    lead = grid.lead_axis
    band = grid.chunks[lead] * math.prod(grid.shape[lead + 1 :]) * grid.item_bytes
    if band <= max(BAND_BYTES, grid.chunk_bytes):
        return None
    if grid.chunk_bytes > BAND_BYTES:  # as Dask writes them. Each band then lies within one.
        part = next(slabs(grid.chunks, grid.item_bytes, CHUNK_BYTES))
        return trim_to_blocks(grid.shape, box_shape(part), grid.item_bytes)
    if is_volume(grid.shape, grid.item_bytes):
        sides = zip(grid.shape, grid.chunks, strict=True)
        grid = replace(grid, shape=tuple(n * max(1, size // BOX_PARTS // n) for size, n in sides))
    return trim_to_blocks(source.shape, grid.whole_chunks(CHUNK_BYTES), grid.item_bytes)


def _depth_to_read_once(source: LazyArray) -> int:
    """A layer of boxes should hold whole layers of the source's chunks, where those fit."""
    if source.read_unit is None or len(source.shape) < 3:
        return 1
    depth = min(source.read_unit[-3], source.shape[-3])
    fits = 0 < depth * math.prod(source.shape[-2:]) * source.dtype.itemsize <= BAND_BYTES
    return depth if fits else 1


def _is_ragged(value: list[Any] | tuple[Any, ...]) -> bool:
    """Host arrays of one shape are stacked, as NumPy would."""
    if not value or isinstance(value, _Rows) or isinstance(value[0], str | bytes):
        return bool(value)
    if not all(getattr(row, "ndim", 0) for row in value):
        return False
    intake.check_plain(value)
    return len({tuple(row.shape) for row in value}) > 1 or not intake.numpy_takes(value[0])


def _without_objects(array: np.ndarray) -> Any:
    """A flat array's strings, bytes or arrays as rows, and other strings at a fixed width."""
    items = array.ravel().tolist()
    kinds = {str if isinstance(item, str) else type(item) for item in items}
    if kinds not in ({str}, {bytes}, {np.ndarray}):
        return np.empty(array.shape, "U1") if array.dtype.kind == "T" and not items else array
    if array.ndim == 1:
        return _Rows(items)
    fixed = None if kinds == {np.ndarray} else np.array(items)
    return fixed.reshape(array.shape) if fixed is not None and fixed.tolist() == items else array


class _Rows(list[Any]):
    """Ragged even if they are all of one length."""


def check_chunk_names(names: list[str], chunks: Any) -> None:
    if isinstance(chunks, Mapping) and (unknown := chunks.keys() - set(names)):
        raise ValueError(f"chunks names {unknown.pop()!r}, but the arrays are {names}")
