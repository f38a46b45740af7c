"""A Writer's storage options: applied to new arrays, and checked against those of a file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarr.api.arrays import Array
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.dims import dims_by_name, with_dims
from gpuarr.api.kept_attrs import checked_labels, labels_brought
from gpuarr.api.planning import check_chunk_names
from gpuarr.changing.rows import Batch, RowType
from gpuarr.changing.table import Table
from gpuarr.engines.spec import ArraySpec, Compression, plan_array
from gpuarr.formats.labels import Labels, coordinates, never_rounded
from gpuarr.formats.manifest import LONE_NAME, Manifest, ragged_parts
from gpuarr.formats.registry import Format
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Settings
from gpuarr.pipeline.engine_choice import check_codec
from gpuarr.scheduler import MEMORY_BUDGET

_LEAST_CHUNK_BYTES = 16 << 10


@dataclass(frozen=True)
class WriterOptions:
    path: str
    format: Format
    compression: CompressionOptions
    chunks: Any
    dims: Any

    def labels(
        self, batches: dict[str, Batch], values: Mapping[str, Any], known: Mapping[str, Labels]
    ) -> dict[str, Labels]:
        """Of new arrays: those that the first batch brings, with `dims` over them."""
        shapes, labels = _shapes(batches), dict(known)
        for name, value in values.items():
            if isinstance(value, Array):
                labels[name] = checked_labels(name, labels_brought(name, value))
        return with_dims(labels, shapes, {} if self.dims is None else self.dims)

    def plan(
        self, batches: dict[str, Batch], labels: Mapping[str, Labels], attrs: Mapping[str, Any]
    ) -> tuple[ArraySpec, ...]:
        """The empty dense arrays that will hold these."""
        kinds = [batch.row_type.kind for batch in batches.values()]
        if not self.format.holds_mappings and (list(batches), kinds) != ([LONE_NAME], ["dense"]):
            raise ValueError(
                f"{self.path}: a .b2nd file holds one dense array. Write several arrays or "
                "ragged rows to .h5."
            )
        self.compression.check_names(batches)
        check_chunk_names(list(batches), self.chunks)
        planned, axes = {}, coordinates(labels, _shapes(batches), attrs)
        never = never_rounded(labels, batches, attrs, self.compression.has_abs_error)
        # Each array holds a chunk's rows in memory, so a wide table gets smaller chunks.
        specs, room = [], max(_LEAST_CHUNK_BYTES, MEMORY_BUDGET // len(batches))
        for name, batch in batches.items():
            how = self.compression.of(name, name in axes or name in never)
            spec = self._plan_rows(name, batch.row_type, how, room, name in axes)
            planned[name] = spec.compression
            specs.append(replace(spec, shape=(0, *spec.shape[1:])))
            if batch.lengths is not None:
                offsets = ragged_parts(name)[1], (1,), np.dtype("<i8")
                spec = plan_array(*offsets, spec.encoding, how.lossless(), None, room)
                specs.append(replace(spec, shape=(0,)))
        self.compression.check_applied(planned, never)
        return tuple(specs)

    def _plan_rows(
        self, name: str, rows: RowType, how: Compression, room: int | None, is_coordinate: bool
    ) -> ArraySpec:
        """Of a dense array, or of a ragged one's values, whose chunks only a mapping can set."""
        chunks = self.chunks if rows.kind == "dense" and not is_coordinate else None
        if isinstance(self.chunks, Mapping):
            chunks = self.chunks.get(name)
        shape = (1, *rows.inner)
        encoding = self.format.encoding(shape, how)
        stored_name = name if rows.kind == "dense" else ragged_parts(name)[0]
        return plan_array(stored_name, shape, rows.dtype, encoding, how, chunks, room)

    def check_matches(self, table: Table, settings: Settings) -> None:
        """An option left at its default follows the file; one that was set must not be ignored."""
        manifest = table.manifest
        axes = coordinates(manifest.labels, manifest.shapes, manifest.attrs)
        has_abs_error = self.compression.has_abs_error
        never = never_rounded(manifest.labels, manifest.shapes, manifest.attrs, has_abs_error)
        if table.row_types:
            self.compression.check_names(table.row_types)
            self._check_dims(manifest)
        for name, rows in table.row_types.items():
            stored = table.stored_spec(name)
            has = stored.compression
            check_codec(has.codec, settings)
            wanted = self.compression.for_appending(name, name in axes or name in never, has)
            planned = self._plan_rows(name, rows, wanted, None, name in axes)
            chunks = self.chunks.get(name) if isinstance(self.chunks, Mapping) else self.chunks
            takes_any = rows.kind == "dense" and name not in axes
            sets_chunks = chunks is not None and (takes_any or chunks is not self.chunks)
            if planned.compression != has or (sets_chunks and planned.chunks != stored.chunks):
                raise ValueError(
                    f"{name!r} in {self.path} has codec={has.codec!r}, level={has.level}, "
                    f"keep_bits={has.keep_bits}, abs_error={has.abs_error} and "
                    f"chunks={stored.chunks}, which appending cannot change: leave those "
                    "options out"
                )

    def _check_dims(self, manifest: Manifest) -> None:
        given = {} if self.dims is None else dims_by_name(self.dims, manifest.shapes)
        for name, dims in given.items():
            has = manifest.labels[name].dims if name in manifest.labels else None
            if dims != has:
                raise ValueError(
                    f"{name!r} in {self.path} has dims={has}, which appending cannot change: leave "
                    'dims= out, or set them in a file that is open with mode="r+"'
                )


def _shapes(batches: Mapping[str, Batch]) -> dict[str, Shape]:
    shapes = {}
    for name, batch in batches.items():
        is_dense = batch.row_type.kind == "dense"
        shapes[name] = (batch.count, *batch.row_type.inner) if is_dense else (batch.count,)
    return shapes
