"""Copying an open file's arrays to a new file, in bounded memory and with nothing lost."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from gpuarr import interrupts
from gpuarr.codecs.spec import Compression, plan_array
from gpuarr.devices.host import HostArray
from gpuarr.devices.placement import Placement
from gpuarr.errors import UnsupportedError
from gpuarr.formats import exporting
from gpuarr.formats.creating import builder_of
from gpuarr.formats.files import Storage
from gpuarr.formats.manifest import Manifest, check_array_names, check_attrs, ragged_parts
from gpuarr.formats.ragged import StoredRagged
from gpuarr.formats.stored import StoredArray, StoredFile
from gpuarr.layout.dtypes import as_bytes, check_storable
from gpuarr.layout.grid import Grid, Shape
from gpuarr.layout.indexing import parse_index
from gpuarr.pipeline.results import read_new
from gpuarr.pipeline.settings import Settings
from gpuarr.pipeline.write import write_chunks

FLAT_SUFFIXES = (".npy", ".npz", ".safetensors")

Advance = Callable[[int], None]
Write = Callable[[Storage, Advance], None]

_PART_BYTES = 32 << 20
_MOST_NAMES = 10


def plan_output(
    source: StoredFile, kind: str, compression: Compression, settings: Settings
) -> Write:
    """Refuse what a file of this kind cannot hold, or else return the function that writes one."""
    ragged = {n: a.row_kind for n, a in source.arrays.items() if isinstance(a, StoredRagged)}
    if kind in ("npy", "b2nd") and len(source.arrays) != 1:
        raise UnsupportedError(
            f"a .{kind} file holds one array, but {source.path} has {_list(source.arrays)}: "
            "pick one with --name, or write .h5"
        )
    if kind != "hdf5" and ragged:
        raise UnsupportedError(
            f"a .{kind} file cannot hold rows of different lengths, as in {_list(ragged)}: "
            "pick other arrays with --name, or write .h5"
        )
    if kind in ("hdf5", "b2nd"):
        return _plan_chunked(source, ragged, kind, compression, settings)
    lost = [n for n, v in source.attrs.items() if kind != "safetensors" or not isinstance(v, str)]
    if lost:
        limit = "only attributes that are text" if kind == "safetensors" else "no attributes"
        raise UnsupportedError(
            f"a .{kind} file holds {limit}, but {source.path} has {_list(lost)}: "
            "pass --drop-attrs, or write .h5"
        )
    if compression.codec not in ("auto", "none", "gzip" if kind == "npz" else "none"):
        raise UnsupportedError(f"a .{kind} file cannot use {compression.codec}: drop --codec")
    return partial(_write_flat, source, kind, compression.level, settings)


def raw_bytes(source: StoredFile) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in _dense_arrays(source).values())


def _list(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(repr, list(names)[:_MOST_NAMES])) + more or "none"


def _dense_arrays(source: StoredFile) -> dict[str, StoredArray]:
    arrays: dict[str, StoredArray] = {}
    for name in source.arrays:
        array = source.get(name)
        if isinstance(array, StoredRagged):
            arrays.update(zip(ragged_parts(name), (array.values, array.offsets), strict=True))
        else:
            check_storable(array.dtype)
            arrays[name] = array
    return arrays


def _plan_chunked(
    source: StoredFile,
    ragged: dict[str, str],
    kind: str,
    compression: Compression,
    settings: Settings,
) -> Write:
    check_array_names(source.arrays)
    builder_type, arrays = builder_of(kind), _dense_arrays(source)
    specs = tuple(
        plan_array(
            n, a.shape, a.dtype, builder_type.encoding(a.shape, compression), compression, None
        )
        for n, a in arrays.items()
    )
    try:
        attrs = check_attrs(source.attrs)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"{error}. Or pass --drop-attrs.") from None
    manifest = Manifest(specs, source.lone or kind == "b2nd", attrs, ragged=ragged)

    def write(file: Storage, advance: Advance) -> None:
        with contextlib.closing(builder_type(file)) as builder:
            for spec in specs:
                sink = builder.add(spec)
                for origin, part in _parts(arrays[spec.name], spec.chunks, settings):
                    first_chunk = spec.grid.index_of(origin)
                    write_chunks(HostArray.of(part), spec, sink, settings, advance, first_chunk)
            builder.finish(manifest)

    return write


def _write_flat(
    source: StoredFile,
    kind: str,
    level: int | None,
    settings: Settings,
    file: Storage,
    advance: Advance,
) -> None:
    def pieces(array: StoredArray) -> Iterator[memoryview]:
        for _, part in _parts(array, (1,) * max(1, len(array.shape)), settings):
            yield as_bytes(part).data
            advance(part.nbytes)

    streams = [
        exporting.Stream(name, array.shape, array.dtype, partial(pieces, array))
        for name, array in _dense_arrays(source).items()
    ]
    if kind == "npy":
        exporting.write_npy(file, streams[0])
    elif kind == "npz":
        exporting.write_npz(file, streams, level)
    else:
        exporting.write_safetensors(file, streams, source.attrs)


def _parts(
    array: StoredArray, unit: Shape, settings: Settings
) -> Iterator[tuple[Shape, np.ndarray]]:
    """The array in C order, as parts with their origins. Each is a run of whole `unit` chunks."""
    shape, extents = array.shape or (1,), list(unit)
    if not math.prod(shape):
        return
    for axis in range(len(shape) - 1, -1, -1):
        fitting = max(1, _PART_BYTES // (math.prod(extents) * array.dtype.itemsize))
        extents[axis] = min(shape[axis], extents[axis] * fitting)
        if extents[axis] < shape[axis]:
            break
    grid = Grid(shape, tuple(extents), array.dtype.itemsize)
    for number in range(grid.count):
        interrupts.check()
        index = parse_index(grid.box(number) if array.shape else ..., array.shape)
        yield grid.origin(number), read_new(array, index, Placement(None, True), settings)
