"""`gpuarr.dask.save`."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.api import saving
from gpuarr.dask.common import require_dask, task_threads
from gpuarr.devices import cuda, sparse_matrices
from gpuarr.engines.spec import ArraySpec, Compression, plan_array
from gpuarr.formats.arrays import Attrs
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import LONE_NAME, Manifest, check_attrs, check_dims
from gpuarr.formats.registry import format_for
from gpuarr.formats.sharded_spec import Shard, ShardedSpec, new_shard_name
from gpuarr.kinds.opening import open_stored
from gpuarr.kinds.sharded.writing import shard_location, sharded_save, sharded_target
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Settings
from gpuarr.storage.location import Where, locate
from gpuarr.storage.urls import Url


def save(
    x: Any,
    path: Where,
    *,
    codec: str = "auto",
    level: int | None = None,
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    dims: Any = None,
    keep_bits: int | None = None,
    abs_error: float | None = None,
    engine: str = "auto",
    threads: int | None = None,
    sync: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> saving.Report:
    """Compute a Dask array of NumPy or CuPy blocks, with each worker writing its own to disk.

    Each block becomes a file in a new folder beside `path`, which the client and all workers must
    see. The small HDF5 file at `path` is written last, so an earlier array stays whole until then.

    Args:
        chunks: The chunks inside each shard, not Dask's: rows in a chunk, or a chunk shape.
        threads: For each task. By default one for a host block, and all cores for a GPU's.

    The other arguments are as for `gpuarr.save`.

    Example:
        report = gpuarr.dask.save(a @ a.T, "gram.h5")
    """
    started = time.perf_counter()
    dask = require_dask()
    if not isinstance(x, dask.array.Array):
        raise TypeError(
            f"gpuarr.dask.save(x, path) takes one Dask array, not {type(x).__name__}: "
            "gpuarr.save takes arrays that are already in memory"
        )
    location, attrs = sharded_target(locate(path, storage_options)), check_attrs(attrs)
    path = str(location)
    Settings.parse(engine, threads)
    dims = check_dims(dims, x.ndim, LONE_NAME)
    labels = {LONE_NAME: Labels(dims, Attrs())} if dims else {}
    compression = Compression.parse(codec, level, keep_bits, abs_error)
    _plan_largest_shard(path, x.chunks, x.dtype, compression, chunks)

    staged = sharded_save(location, sync)
    options = {**vars(compression), "chunks": chunks, "engine": engine, "sync": staged.flush_shards}
    writer = _BlockWriter(staged.folder, x.numblocks, x.dtype, options, threads)
    try:
        staged.begin()
        # As one blockwise step, writing is fused with the task that makes the block.
        written = x.map_blocks(
            writer,
            name=f"gpuarr-save-{os.urandom(16).hex()}",
            chunks=tuple((1,) * count for count in x.numblocks),
            meta=np.empty((0,) * x.ndim, object),
        ).compute()
        parts = _measure_parts(written, x.chunks)
        plan = _plan_largest_shard(path, parts, x.dtype, compression, chunks)
        spec = ShardedSpec(
            LONE_NAME,
            x.dtype,
            tuple(tuple(filter(None, lengths)) for lengths in parts),
            tuple(map(min, plan.chunks, plan.grid.shape)),
            compression,
            staged.folder_name,
            tuple(block.shard for block in written.flat if block.shard),
        )
        sizes = {shard.file: shard.stored_bytes for shard in spec.shards}
        with staged.commit(sizes) as file:
            manifest = Manifest((), True, attrs, sharded=(spec,), labels=labels)
            format_for(path).build(file, manifest).finish()
            stored_bytes = file.size() + sum(sizes.values())
    except BaseException:
        staged.abandon()
        raise
    raw_bytes = math.prod(spec.shape) * x.dtype.itemsize
    return saving.Report(path, raw_bytes, stored_bytes, time.perf_counter() - started)


def _plan_largest_shard(
    path: str, parts: Any, dtype: np.dtype, compression: Compression, chunks: Any
) -> ArraySpec:
    """Raises in the client whatever a bad option would raise in every task."""
    check_storable(dtype)
    # A length that Dask does not know is NaN, which is not above zero.
    shape = tuple(max((int(n) for n in lengths if n > 0), default=1) for lengths in parts)
    encoding = format_for(path).encoding(shape, compression)
    plan = plan_array(LONE_NAME, shape, dtype, encoding, compression, chunks, box_step=1)
    if plan.compression != compression:
        option = "abs_error" if compression.keep_bits is None else "keep_bits"
        raise ValueError(f"{option} rounds floats, but the dtype is {dtype}: drop {option}=")
    return plan


@dataclass(frozen=True)
class _Written:
    shape: Shape
    shard: Shard | None  # None for an empty block


@dataclass(frozen=True)
class _BlockWriter:
    """The task that saves one block. Only the shard's name and identity go back to the client."""

    folder: str | Url
    counts: Shape
    dtype: np.dtype
    options: dict[str, Any]
    threads: int | None

    def __call__(self, block: Any, block_id: Shape = ()) -> np.ndarray:
        shape = tuple(np.shape(block))
        if len(shape) != len(self.counts):
            raise ValueError(
                f"block {block_id} has shape {shape}, but the Dask array has {len(self.counts)} "
                "axes: correct drop_axis= or new_axis= in the step that makes it"
            )
        shard = self._write(block, block_id) if math.prod(shape) else None
        return np.full((1,) * len(shape), _Written(shape, shard), object)

    def _write(self, block: Any, block_id: Shape) -> Shard:
        if sparse_matrices.is_sparse(block):
            raise TypeError(
                f"block {block_id} is sparse, but shards are dense: map toarray() over the blocks, "
                "or save the computed matrix with gpuarr.save"
            )
        if np.isscalar(block):  # which has lost its byte order, or its length as a string
            block = np.asarray(block)
            block = block.astype(self.dtype) if np.can_cast(block.dtype, self.dtype) else block
        if block.dtype != self.dtype:
            raise ValueError(
                f"block {block_id} is {block.dtype}, but the Dask array claims {self.dtype}: "
                "correct dtype= or meta= in the step that makes it"
            )
        name = new_shard_name(int(np.ravel_multi_index(block_id or (0,), self.counts or (1,))))
        path: Any = shard_location(self.folder, name)
        threads = task_threads(self.threads, on_gpu=cuda.is_cupy_array(block))
        report = saving.save(block, path, **self.options, threads=threads, progress=False)
        stored = open_stored(path, True)
        stored.close()
        assert stored.uuid is not None
        return Shard(name, stored.uuid, report.stored_bytes)


def _measure_parts(written: np.ndarray, claimed: Any) -> list[list[int]]:
    """The blocks' lengths along each axis, which Dask may not have known."""
    parts = [list(lengths) for lengths in claimed]
    for block_id, block in np.ndenumerate(written):
        for lengths, place, length in zip(parts, block_id, block.shape, strict=True):
            if math.isnan(lengths[place]):
                lengths[place] = length
        expected = tuple(lengths[place] for lengths, place in zip(parts, block_id, strict=True))
        if block.shape != expected:
            raise ValueError(
                f"block {block_id} has shape {block.shape}, but its place in the Dask array has "
                f"{expected}: correct chunks= in the step that makes it"
            )
    return [list(map(int, lengths)) for lengths in parts]
