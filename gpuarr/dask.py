"""Saving and loading Dask arrays, for data that outgrows one GPU or one machine.

gpuarr.dask.save(x, "matrix.h5")
x = gpuarr.dask.load("matrix.h5", device="cuda")
"""

import errno
import math
import os
import pickle
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuarr import file as files
from gpuarr import saving
from gpuarr.codecs.spec import ArraySpec, Compression, plan_array
from gpuarr.devices import cuda
from gpuarr.devices.placement import Placement
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.formats.creating import builder_for, format_for
from gpuarr.formats.files import as_path
from gpuarr.formats.manifest import LONE_NAME, check_attrs
from gpuarr.formats.opening import open_stored
from gpuarr.formats.sharded.handles import KeptOpen
from gpuarr.formats.sharded.reading import ShardedArray
from gpuarr.formats.sharded.spec import Shard, ShardedSpec, new_shard_name
from gpuarr.formats.stored import StoredArray
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import Grid, Shape
from gpuarr.pipeline.settings import Settings

__all__ = ["load", "save"]


def _require_dask() -> Any:
    try:
        import dask.array
    except ImportError as error:
        raise ImportError(
            f"gpuarr.dask needs Dask ({error}). Install gpuarr's dask extra, or run "
            '`pip install "dask[array,distributed]"`.',
            name="dask",
        ) from error
    return dask


def save(
    x: Any,
    path: str | os.PathLike[str],
    *,
    codec: str = "auto",
    level: int | None = None,
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    keep_bits: int | None = None,
    engine: str = "auto",
    threads: int | None = None,
    sync: bool | None = None,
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
    dask = _require_dask()
    from gpuarr.formats.sharded.writing import ShardedSave  # imports h5py

    if not isinstance(x, dask.array.Array):
        raise TypeError(
            f"gpuarr.dask.save(x, path) takes one Dask array, not {type(x).__name__}: "
            "gpuarr.save takes arrays that are already in memory"
        )
    path, attrs = as_path(path), check_attrs(attrs)
    if format_for(path) != "hdf5":
        raise ValueError(f"{path}: only HDF5 can join shards into one array. Use .h5.")
    Settings.parse(engine, threads)
    compression = Compression.parse(codec, level, keep_bits)
    _plan_largest_shard(path, x.chunks, x.dtype, compression, chunks)

    staged = ShardedSave(path, sync)
    options = {**vars(compression), "chunks": chunks, "engine": engine, "sync": staged.flush_shards}
    writer = _BlockWriter(staged.folder, x.numblocks, x.dtype, options, threads)
    with staged.staging():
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
        stored_bytes = staged.commit(spec, attrs) + sum(shard.stored_bytes for shard in spec.shards)
    raw_bytes = math.prod(spec.shape) * x.dtype.itemsize
    return saving.Report(path, raw_bytes, stored_bytes, time.perf_counter() - started)


def _plan_largest_shard(
    path: str, parts: Any, dtype: np.dtype, compression: Compression, chunks: Any
) -> ArraySpec:
    """Raises in the client whatever a bad option would raise in every task."""
    check_storable(dtype)
    # A length that Dask does not know is NaN, which is not above zero.
    shape = tuple(max((int(n) for n in lengths if n > 0), default=1) for lengths in parts)
    encoding = builder_for(path).encoding(shape, compression)
    plan = plan_array(LONE_NAME, shape, dtype, encoding, compression, chunks)
    if plan.compression != compression:
        raise ValueError(f"keep_bits rounds floats, but the dtype is {dtype}: drop keep_bits=")
    return plan


@dataclass(frozen=True)
class _Written:
    shape: Shape
    shard: Shard | None  # None for an empty block


@dataclass(frozen=True)
class _BlockWriter:
    """The task that saves one block. Only the shard's name and identity go back to the client."""

    folder: str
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
        if np.isscalar(block):  # which has lost its byte order, or its length as a string
            block = np.asarray(block)
            block = block.astype(self.dtype) if np.can_cast(block.dtype, self.dtype) else block
        if block.dtype != self.dtype:
            raise ValueError(
                f"block {block_id} is {block.dtype}, but the Dask array claims {self.dtype}: "
                "correct dtype= or meta= in the step that makes it"
            )
        # Never made here: a task that outlives a failed save must not bring the folder back.
        if not os.path.isdir(self.folder):
            raise FileNotFoundError(
                errno.ENOENT,
                "this worker cannot see the shards' folder: the client and all workers must "
                "share the file system, at the same path",
                self.folder,
            )
        name = new_shard_name(int(np.ravel_multi_index(block_id or (0,), self.counts or (1,))))
        path = os.path.join(self.folder, name)
        threads = _task_threads(self.threads, on_gpu=cuda.is_cupy_array(block))
        report = saving.save(block, path, **self.options, threads=threads, progress=False)
        stored = open_stored(path, True)
        stored.close()
        assert stored.uuid is not None
        return Shard(name, stored.uuid, report.stored_bytes)


def _task_threads(threads: int | None, *, on_gpu: bool) -> int | None:
    """Dask already runs a task on each core, but only one for each GPU."""
    return threads or (None if on_gpu else 1)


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


def load(
    path: str | os.PathLike[str],
    device: Any = "cpu",
    *,
    name: str | None = None,
    chunks: Any = "auto",
    engine: str = "auto",
    verify: bool = True,
    threads: int | None = None,
) -> Any:
    """Open any file that `gpuarr.open` reads as a Dask array, or a dict of them, reading no data.

    Args:
        device: "cpu" for NumPy blocks, or "cuda" for CuPy blocks on each worker's current GPU.
            An index or "cuda:1" names a GPU as each worker counts them.
        chunks: "auto" gives a block for each shard, or else whole chunks up to Dask's
            `array.chunk-size`; a size such as "64MiB" gives whole chunks up to that. Anything
            else means what it does in `dask.array.from_array`.
        threads: For each task. By default one for a host block, and all cores for a GPU's.

    The other arguments are as for `gpuarr.load`.

    Example:
        total = gpuarr.dask.load("gram.h5", device="cuda").sum().compute()
    """
    dask = _require_dask()
    path, device = as_path(path), _device_name(device)
    Settings.parse(engine, threads)
    if engine == "gpu" and device == "cpu":
        raise DeviceError('engine="gpu" decompresses into GPU memory: pass device="cuda" with it')
    threads = _task_threads(threads, on_gpu=device != "cpu")
    with files.open(os.path.realpath(path), verify=verify, threads=threads) as file:
        stored_file, closed_file = file._open(), pickle.dumps(file)
        as_dict = name is None and not stored_file.lone
        status = os.stat(file.path)
        version = (file.path, stored_file.uuid, status.st_size, status.st_mtime_ns)
        opened: KeptOpen[files.File] = KeptOpen()
        arrays = {}
        for key in list(file) if name is None else [name]:
            stored = stored_file.get(key)
            if not isinstance(stored, StoredArray):
                raise UnsupportedError(
                    f"{key!r} in {path} is ragged, which a Dask array cannot be: pick another "
                    "array with name=, or read its rows with gpuarr.open"
                )
            place = "cpu" if as_dict and stored.dtype.kind in "SUTO" else device
            source = _Source(closed_file, opened, key, stored.shape, stored.dtype, place, engine)
            blocks = _choose_blocks(dask, stored, chunks)
            token = dask.base.tokenize(version, key, stored.shape, blocks, place, engine, verify)
            arrays[key] = dask.array.from_array(
                source,
                blocks,
                name=f"gpuarr-load-{token}",
                asarray=False,
                meta=_meta(stored, place),
            )
    return arrays if as_dict else arrays.popitem()[1]


@dataclass(frozen=True, eq=False)
class _Source:
    """What Dask slices. It opens the file where a task first reads it, never in the scheduler."""

    closed_file: bytes  # unpickling a File opens it, and checks that it is still the same one
    opened: KeptOpen[files.File]
    name: str
    shape: Shape
    dtype: np.dtype
    device: str
    engine: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        file = self.opened.get(None, partial(pickle.loads, self.closed_file))
        if isinstance(key, tuple) and not key:
            key = ...  # a 0-d array, where () would give a scalar
        return file[self.name].read(key, self.device, engine=self.engine)


def _device_name(device: Any) -> str:
    """Checks the form only: the client may have no GPU, and must not wake one that it has."""
    if type(device).__module__.partition(".")[0] == "cupy":
        device = getattr(device, "id", device)
    is_index = isinstance(device, int | np.integer) and not isinstance(device, bool)
    text = f"cuda:{device}" if is_index else str(device).strip().lower()
    if not re.fullmatch(r"cpu(:0)?|cuda(:[0-9]+)?", text):
        raise ValueError(
            'device must be "cpu", "cuda" for each worker\'s current GPU, or a GPU\'s index, not '
            f"{device!r}: Dask has to know beforehand what the blocks will be"
        )
    return "cpu" if text.startswith("cpu") else text


def _meta(stored: StoredArray, device: str) -> Any:
    """An empty array of the blocks' type, made without a call to CUDA."""
    shape = (0,) * len(stored.shape)
    on_host = np.zeros(shape, stored.dtype)
    if device == "cpu":
        return on_host
    try:
        cupy = cuda.require_cupy()
    except DeviceError:  # only the workers need it
        return on_host
    Placement(0, named=True).for_dtype(stored.dtype)
    if not shape:  # it has one element, which would need GPU memory
        return on_host
    nothing = cupy.cuda.UnownedMemory(0, 0, None, int(device.partition(":")[2] or 0))
    return cupy.ndarray(shape, stored.dtype, cupy.cuda.MemoryPointer(nothing, 0))


def _choose_blocks(dask: Any, stored: StoredArray, chunks: Any) -> tuple[Shape, ...]:
    shape = stored.shape
    if not shape:
        return ()
    if isinstance(stored, ShardedArray):
        natural: Any = tuple(lengths or (0,) for lengths in stored.spec.parts)
    else:
        natural = stored.chunks
    if isinstance(chunks, str):
        size = dask.config.get("array.chunk-size") if chunks == "auto" else chunks
        limit = dask.utils.parse_bytes(size)
        if not isinstance(stored, ShardedArray):
            chunks = _whole_chunks(stored.grid, limit)
        elif chunks == "auto" or 0 in shape:
            chunks = natural
        else:
            chunks = _blocks_near_shards(stored, limit)
    return dask.array.core.normalize_chunks(
        chunks, shape, dtype=stored.dtype, previous_chunks=natural
    )


def _whole_chunks(grid: Grid, limit: int) -> Shape:
    """The largest block of whole chunks within `limit` bytes, grown from the last axis first."""
    extents = [
        min(chunk, max(1, size)) for chunk, size in zip(grid.chunks, grid.shape, strict=True)
    ]
    for axis in reversed(range(len(extents))):
        factor = max(1, limit // (math.prod(extents) * grid.item_bytes))
        extents[axis] = max(1, min(extents[axis] * factor, grid.shape[axis]))
    return tuple(extents)


def _blocks_near_shards(stored: ShardedArray, limit: int) -> tuple[Shape, ...]:
    """Shards over `limit` bytes are cut between their chunks. No block spans two shards."""
    parts = stored.spec.parts
    largest = Grid(tuple(map(max, parts)), stored.grid.chunks, stored.grid.item_bytes)
    return tuple(
        tuple(min(step, length - start) for length in lengths for start in range(0, length, step))
        for lengths, step in zip(parts, _whole_chunks(largest, limit), strict=True)
    )
