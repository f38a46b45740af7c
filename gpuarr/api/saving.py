"""`gpuarr.save`."""

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gpuarr.api.arrays import Array, SparseArray
from gpuarr.api.background import save_later
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.file import File
from gpuarr.api.kept_attrs import attrs_to_save, bring_labels
from gpuarr.api.planning import Contents
from gpuarr.api.uploading import new_file
from gpuarr.devices import intake
from gpuarr.errors import naming
from gpuarr.formats.manifest import LONE_NAME, TREE_NAME, Manifest, check_array_names, check_attrs
from gpuarr.formats.registry import Format, format_for
from gpuarr.kinds.foreign_sparse import beside_matrices
from gpuarr.layout.sizes import format_bytes, format_ratio, format_seconds
from gpuarr.pipeline.call import Call, Progress, Settings, check_progress
from gpuarr.storage.location import (
    Location,
    Where,
    as_target,
    is_file_object,
    locate,
    name_for_format,
    order_key,
)


@dataclass(frozen=True, repr=False)
class Report:
    """What a save did."""

    path: str
    raw_bytes: int
    stored_bytes: int
    seconds: float

    @property
    def ratio(self) -> float:
        return self.raw_bytes / self.stored_bytes

    def __repr__(self) -> str:
        return (
            f"{self.path}: {format_bytes(self.raw_bytes)} stored in "
            f"{format_bytes(self.stored_bytes)} ({format_ratio(self.ratio)}) "
            f"in {format_seconds(self.seconds)}"
        )


@dataclass(frozen=True)
class Save:
    """One call's checked options."""

    path: Location
    format: Format
    compression: CompressionOptions
    settings: Settings
    sync: bool | None
    progress: Progress
    wait: bool
    started: float

    @classmethod
    def parse(
        cls,
        x: Any,
        path: Any,
        compression: CompressionOptions,
        settings: Settings,
        sync: bool | None,
        progress: Progress,
        wait: bool,
        storage_options: Any,
    ) -> Self:
        started = time.perf_counter()
        if (
            isinstance(x, str | os.PathLike)
            and not isinstance(path, str | bytes | os.PathLike)
            and not is_file_object(path)
        ):
            raise TypeError("the array comes first, unlike in NumPy: call gpuarr.save(x, path)")
        path = locate(path, storage_options)
        format = format_for(name_for_format(path))
        check_progress(progress)
        if not isinstance(wait, bool | np.bool_):
            raise TypeError(f"wait must be True or False, not {wait!r}")
        if not wait and settings.engine == "gpu":
            raise ValueError('wait=False compresses a copy on the host: drop engine="gpu"')
        if not wait and progress is None:
            progress = False  # a bar would cut into the caller's own output
        return cls(path, format, compression, settings, sync, progress, wait, started)

    def run(self, contents: Contents, chunks: Any, lone: bool, attrs: Any) -> Any:
        manifest = contents.plan(self.format, self.compression, chunks, lone, check_attrs(attrs))
        if self.wait:
            return self._write(self.path, manifest, contents)
        path = as_target(self.path)  # the caller may change its folder, or a link
        return save_later(
            contents, order_key(path), self.settings, partial(self._write, path, manifest)
        )

    def _write(self, path: Location, manifest: Manifest, contents: Contents) -> Report:
        raw_bytes = contents.raw_bytes
        with new_file(path, self.sync, self.progress, raw_bytes) as (file, progress):
            with Call(self.settings, progress, raw_bytes, "saving") as call:
                contents.write(file, self.format, manifest, call)
            stored_bytes = file.size()
        return Report(str(self.path), raw_bytes, stored_bytes, time.perf_counter() - self.started)


def save(
    x: Any,
    path: Where,
    *,
    codec: str = "auto",
    level: int | None = None,
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    dims: Any = None,
    keep_bits: int | Mapping[str, int | None] | None = None,
    abs_error: float | Mapping[str, float | None] | None = None,
    engine: str = "auto",
    threads: int | None = None,
    sync: bool | None = None,
    progress: Progress = None,
    wait: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Write an array, or a mapping of names to arrays, from a GPU or the host to one file.

    An existing file is replaced only once the new one is complete.

    Args:
        x: A CuPy, NumPy, PyTorch or JAX array, or anything with DLPack or an array interface.
            One that is on disk (gpuarr's, h5py's or Zarr's) is copied a part at a time. A list of
            strings, bytes or arrays of different lengths becomes a ragged array. A sparse matrix
            of SciPy's, CuPy's or PyTorch's stays sparse. An xarray object keeps its labels.
        path: A path, a bucket's URL or a binary file object. `.b2nd` writes a Blosc2 array; other
            names write HDF5.
        codec: "auto" (gpuarr's recipes), "zstd", "lz4", "gzip" (needs no HDF5 plugin) or "none".
        level: 1 to 9 for zstd and lz4, 0 to 9 for gzip.
        chunks: Rows in a chunk, a chunk shape, or a mapping of names to either.
        attrs: Names and JSON values, up to 1 MiB in all. They are added to those that an open file
            or an array on disk brings with it, and None leaves one of those out.
        dims: A name for each axis, such as ("y", "x"), or a mapping of arrays' names to those.
        keep_bits: Round floats to this many mantissa bits. This loses data; the default does not.
            A mapping rounds the arrays that it names. One number rounds all but coordinates.
        abs_error: Round floats so that none changes by more than this. It may be a mapping too.
        engine: Where to compress: "cpu", "gpu" or "auto".
        threads: By default, the cores that this process may use.
        sync: Whether to flush to stable storage. By default, only when replacing a file.
        progress: True or False for a bar, or a function of the bytes done and the total.
            By default, a bar appears on a terminal or in a notebook once the work is slow.
        wait: False returns as soon as `x` is copied to the host, and writes in the background.
        storage_options: For a URL, obstore's settings: its endpoint, credentials and so on.

    Returns:
        A Report, or with wait=False a `concurrent.futures.Future` of one.

    Example:
        report = gpuarr.save(matrix, "matrix.h5", attrs={"units": "mm"})
    """
    compression = CompressionOptions.parse(codec, level, keep_bits, abs_error)
    settings = Settings.parse(engine, threads)
    job = Save.parse(x, path, compression, settings, sync, progress, wait, storage_options)
    if intake.is_xarray(x):
        if dims is not None:
            raise ValueError("an xarray object has its own dims: drop dims=, or use its rename()")
        labelled = _xarray_contents(job)
        labelled.add_whole(x, job.path)
        return job.run(labelled, chunks, labelled.is_lone, labelled.file_attrs(attrs))
    contents, lone = Contents(), not intake.is_mapping(x)
    arrays = {LONE_NAME: x}
    if lone:
        contents.add(LONE_NAME, x)
    elif job.format.holds_mappings:
        contents, arrays = _take_all(x, job)
    if not job.format.holds_mappings and (contents.ragged or contents.sparse or not lone):
        raise ValueError(
            f"{job.path}: a .b2nd file holds one array. Save a mapping, ragged rows or a sparse "
            "matrix as .h5."
        )
    used = bring_labels(contents, arrays, attrs, lone)
    contents.name_axes(dims)
    return job.run(contents, chunks, lone, attrs_to_save(x, attrs, used))


def _xarray_contents(job: Save) -> Any:
    from gpuarr.api.from_xarray import XarrayContents  # imports xarray

    return XarrayContents(job.format, job.wait)


def _take_all(arrays: Mapping[str, Any], job: Save) -> tuple[Contents, dict[str, Any]]:
    """With the arrays whose labels are still to be brought, by the names that they got."""
    contents, values = Contents(), dict(arrays.items())
    if isinstance(arrays, File):
        matrices = {name for name, value in values.items() if isinstance(value, SparseArray)}
        values = beside_matrices(values, matrices)
        contents.xarray = dict(arrays._open().xarray)
    for name, value in values.items():
        if intake.is_mapping(value):
            raise TypeError(
                f"{name!r} is a nested mapping: use gpuarr.checkpoint.save, or flatten it to "
                f'names like "{name}/part"'
            )
    is_a_copy = isinstance(values.get(TREE_NAME), Array)  # of a checkpoint
    check_array_names(values.keys() - {TREE_NAME} if is_a_copy else values)
    if "xarray" in sys.modules and any(map(intake.is_xarray, values.values())):
        labelled = _xarray_contents(job)
        contents, values = labelled, labelled.add_among(values)
    for name, value in values.items():
        with naming(name.__repr__):
            contents.add(name, value)
    return contents, values
