"""`gpuarr.save`."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuarr import interrupts
from gpuarr.codecs.spec import ArraySpec, Compression, plan_array
from gpuarr.devices import intake
from gpuarr.formats.creating import Builder, builder_for
from gpuarr.formats.files import as_path, replacing
from gpuarr.formats.manifest import LONE_NAME, Manifest, check_array_names, check_attrs
from gpuarr.layout.sizes import format_bytes, format_ratio, format_seconds
from gpuarr.pipeline.settings import Meter, Progress, Settings
from gpuarr.pipeline.write import write_chunks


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
    progress: Progress = None,
) -> Report:
    """Write an array, or a mapping of names to arrays, from a GPU or the host to one file.

    An existing file is replaced only once the new one is complete.

    Args:
        x: A CuPy, NumPy, PyTorch or JAX array, or anything with DLPack or an array interface.
        path: `.b2nd` writes a Blosc2 array; other names write HDF5.
        codec: "auto" (gpuarr's recipes), "zstd", "lz4", "gzip" (needs no HDF5 plugin) or "none".
        level: 1 to 9 for zstd and lz4, 0 to 9 for gzip.
        chunks: Rows in a chunk, a chunk shape, or a mapping of names to either.
        attrs: Names and JSON values, up to 1 MiB in all.
        keep_bits: Round floats to this many mantissa bits. This loses data; the default does not.
        engine: Where to compress: "cpu", "gpu" or "auto".
        threads: By default, the cores that this process may use.
        sync: Whether to flush to stable storage. By default, only when replacing a file.
        progress: True or False for a bar, or a function of the bytes done and the total.
            By default, a bar appears on a terminal or in a notebook once the work is slow.

    Example:
        report = gpuarr.save(matrix, "matrix.h5", attrs={"units": "mm"})
    """
    started = time.perf_counter()
    if isinstance(x, str | os.PathLike) and not isinstance(path, str | bytes | os.PathLike):
        raise TypeError("the array comes first, unlike in NumPy: call gpuarr.save(x, path)")
    path = as_path(path)
    builder_type, settings = builder_for(path), Settings.parse(engine, threads)
    compression = Compression.parse(codec, level, keep_bits)
    lone = not intake.is_mapping(x)
    if not lone and not builder_type.holds_mappings:
        raise ValueError(f"{path}: a .b2nd file holds one array. Save a mapping as .h5.")
    sources = {LONE_NAME: intake.readable(x)} if lone else _take_mapping(x)
    manifest = Manifest(_plan(sources, builder_type, compression, chunks), lone, check_attrs(attrs))
    raw_bytes = sum(spec.raw_bytes for spec in manifest.arrays)

    with Meter(progress, raw_bytes, "saving") as meter, replacing(path, sync) as file:
        with contextlib.closing(builder_type(file)) as builder:
            for spec in manifest.arrays:
                interrupts.check()
                write_chunks(sources[spec.name], spec, builder.add(spec), settings, meter.advance)
            builder.finish(manifest)
        stored_bytes = file.size()
    return Report(path, raw_bytes, stored_bytes, time.perf_counter() - started)


def _take_mapping(arrays: Mapping[str, Any]) -> dict[str, intake.Memory]:
    check_array_names(arrays)
    sources = {}
    for name, value in arrays.items():
        if intake.is_mapping(value):
            raise TypeError(f'{name!r} is a nested mapping: flatten it to names like "{name}/part"')
        try:
            sources[name] = intake.readable(value)
        except TypeError as error:
            raise TypeError(f"{name!r}: {error}") from None
    return sources


def _plan(
    sources: Mapping[str, intake.Memory],
    builder_type: type[Builder],
    compression: Compression,
    chunks: Any,
) -> tuple[ArraySpec, ...]:
    if not isinstance(chunks, Mapping):
        chunks = dict.fromkeys(sources, chunks)
    specs = []
    for name, source in sources.items():
        encoding = builder_type.encoding(source.shape, compression)
        specs.append(
            plan_array(name, source.shape, source.dtype, encoding, compression, chunks.get(name))
        )
    check_options_apply(list(sources), specs, compression, chunks)
    return tuple(specs)


def check_options_apply(
    names: list[str], specs: list[ArraySpec], compression: Compression, chunks: Any
) -> None:
    if isinstance(chunks, Mapping) and (unknown := chunks.keys() - set(names)):
        raise ValueError(f"chunks names {unknown.pop()!r}, but the arrays are {names}")
    if compression.keep_bits is not None and all(s.compression.keep_bits is None for s in specs):
        raise ValueError(
            "keep_bits rounds float16, bfloat16, float32, float64 and complex values, "
            "and there are none here: drop keep_bits="
        )
