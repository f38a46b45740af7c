"""`gpuarr.dask.load`."""

import copy
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.api.arrays import Array
from gpuarr.api.file import File
from gpuarr.dask.common import require_dask, task_threads
from gpuarr.devices import cuda
from gpuarr.devices.placement import Placement
from gpuarr.errors import DeviceError, UnsupportedError
from gpuarr.formats.arrays import StoredArray
from gpuarr.kinds.sharded.reading import ShardedArray
from gpuarr.layout.grid import Grid, Shape
from gpuarr.pipeline.call import Settings
from gpuarr.storage.kept_open import KeptOpen
from gpuarr.storage.location import Where, lasting, locate


def load(
    path: Where,
    device: Any = "cpu",
    *,
    name: str | None = None,
    chunks: Any = "auto",
    engine: str = "auto",
    verify: bool = True,
    threads: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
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
    dask = require_dask()
    location, device = locate(path, storage_options), _device_name(device)
    Settings.parse(engine, threads)
    if engine == "gpu" and device == "cpu":
        raise DeviceError('engine="gpu" decompresses into GPU memory: pass device="cuda" with it')
    threads = task_threads(threads, on_gpu=device != "cpu")
    settings = Settings.parse("auto", threads)
    with File(lasting(location), Placement.parse("cpu"), verify, settings) as file:
        stored_file, closed_file = file._open(), _closed(file)
        name = stored_file.main if name is None else name
        as_dict = name is None and not stored_file.lone
        assert stored_file.source is not None
        # A name leaves out a URL's query and endpoint, and what a file object holds.
        place_in_full = None if isinstance(location, str) else location
        version = file.path, file._identity, stored_file.source.stamp(), place_in_full
        opened: KeptOpen[File] = KeptOpen()
        arrays = {}
        for key in list(file) if name is None else [name]:
            stored = stored_file.get(key)
            if not isinstance(stored, StoredArray):
                raise UnsupportedError(
                    f"{key!r} in {location} is ragged, which a Dask array cannot be: pick another "
                    "array with name=, or read its rows with gpuarr.open"
                )
            place = "cpu" if as_dict and stored.dtype.kind in "SUTO" else device
            source = _Blocks(closed_file, opened, key, stored.shape, stored.dtype, place, engine)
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


@dataclass(frozen=True, eq=False, repr=False)
class _Blocks:
    """What Dask slices. It opens the file where a task first reads it, never in the scheduler."""

    closed_file: dict[str, Any]  # not as a pickle, which would lack a URL's credentials
    opened: KeptOpen[File]
    name: str
    shape: Shape
    dtype: np.dtype
    device: str
    engine: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        file = self.opened.get(None, self._open)
        if isinstance(key, tuple) and not key:
            key = ...  # a 0-d array, where () would give a scalar
        # Not a subclass's own, so that a sparse matrix gives dense blocks.
        return Array.read(file[self.name], key, self.device, engine=self.engine)

    def _open(self) -> File:
        file = File.__new__(File)
        file.__setstate__(self.closed_file)  # which checks that it is still the same one
        return file


def _closed(file: File) -> dict[str, Any]:
    try:
        return copy.deepcopy(file.__getstate__())  # the caller may close a file object
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(
            f"Dask's workers cannot be sent {file.path} ({error}): give a path or a URL"
        ) from None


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
            chunks = stored.grid.whole_chunks(limit)
        elif chunks == "auto" or 0 in shape:
            chunks = natural
        else:
            chunks = _blocks_near_shards(stored, limit)
    return dask.array.core.normalize_chunks(
        chunks, shape, dtype=stored.dtype, previous_chunks=natural
    )


def _blocks_near_shards(stored: ShardedArray, limit: int) -> tuple[Shape, ...]:
    """Shards over `limit` bytes are cut between their chunks. No block spans two shards."""
    parts = stored.spec.parts
    largest = Grid(tuple(map(max, parts)), stored.grid.chunks, stored.grid.item_bytes)
    return tuple(
        tuple(min(step, length - start) for length in lengths for start in range(0, length, step))
        for lengths, step in zip(parts, largest.whole_chunks(limit), strict=True)
    )
