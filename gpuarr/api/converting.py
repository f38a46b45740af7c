"""Copying an open file's arrays to a new file, in bounded memory and with nothing lost."""

from collections.abc import Callable, Iterator
from functools import partial

from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.convert_source import ConvertSource
from gpuarr.api.planning import Contents
from gpuarr.api.to_zarr import ZarrPlan
from gpuarr.engines.spec import Compression
from gpuarr.errors import UnsupportedError, naming, some_of
from gpuarr.formats import exporting
from gpuarr.formats.arrays import Attrs, StoredArray, fetching_ahead
from gpuarr.formats.group_attrs import joined_attrs
from gpuarr.formats.labels import FORBIDS_ROUNDING
from gpuarr.formats.manifest import TREE_NAME, check_array_names, check_attrs
from gpuarr.formats.registry import format_for
from gpuarr.kinds.opening import AnyArray
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.layout.dtypes import check_storable, float_format
from gpuarr.layout.selection import everything
from gpuarr.pipeline.call import Call
from gpuarr.reading.results import stream_bytes
from gpuarr.storage.local import LocalFile

FLAT_SUFFIXES = (".npy", ".npz", ".safetensors")

Convert = Callable[[LocalFile, Call], None]


def plan_output(source: ConvertSource, kind: str, compression: Compression) -> tuple[Convert, int]:
    """Refuse what this kind of file cannot hold. Else, how to write one, and its raw bytes."""
    _check_kinds(source, kind, compression)
    if kind in ("h5", "b2nd"):
        return _plan_chunked(source, kind, compression)
    metadata = _flat_metadata(source, kind)
    if compression.codec not in ("auto", "none", "gzip" if kind == "npz" else "none"):
        raise UnsupportedError(f"a .{kind} file cannot use {compression.codec}: drop --codec")
    for array in source.arrays.values():
        check_storable(array.dtype)
    raw_bytes = sum(array.raw_bytes for array in source.arrays.values())
    return partial(_write_flat, source.arrays, metadata, kind, compression.level), raw_bytes


def plan_zarr(source: ConvertSource, compression: Compression) -> ZarrPlan:
    _check_kinds(source, "zarr", compression)
    return ZarrPlan(source, compression)


def _check_kinds(source: ConvertSource, kind: str, compression: Compression) -> None:
    if kind == "h5":
        return
    arrays = source.arrays
    output = "a Zarr store" if kind == "zarr" else f"a .{kind} file"
    if TREE_NAME in arrays:
        raise UnsupportedError(
            f"{output} cannot hold the plain values and the structure of the checkpoint "
            f"{source.path}: pass --drop-attrs for its arrays alone, or write .h5"
        )
    if kind in ("npy", "b2nd") and len(arrays) != 1:
        main = source.xarray.get("main")
        if main in arrays:
            more = " --drop-attrs" if kind == "npy" else ""
            raise UnsupportedError(
                f"{output} holds one array, so the coordinates in {source.path} would be lost: "
                f"pass --name {main}{more} for the values alone, or write .h5"
            )
        raise UnsupportedError(
            f"{output} holds one array, but {source.path} has {some_of(arrays)}: "
            "pick one with --name, or write .h5"
        )
    row_kinds = ("dense", "str", "bytes") if kind == "zarr" else ("dense",)
    if ragged := [name for name, array in arrays.items() if array.row_kind not in row_kinds]:
        raise UnsupportedError(
            f"{output} cannot hold rows of different lengths, as in {some_of(ragged)}: "
            "pick other arrays with --name, or write .h5"
        )
    sparse = [name for name, array in arrays.items() if isinstance(array, StoredSparse)]
    if sparse and kind != "zarr":
        raise UnsupportedError(
            f"{output} cannot hold sparse matrices, such as {some_of(sparse)}: write .h5, or "
            "save what gpuarr.load gives with sparse=False"
        )
    if compression.is_lossy and kind != "b2nd":
        given = _lossy_options(compression)
        raise UnsupportedError(f"only .h5 and .b2nd files are rounded: drop {given}, or write .h5")


def _plan_chunked(
    source: ConvertSource, kind: str, compression: Compression
) -> tuple[Convert, int]:
    check_array_names(source.arrays.keys() - {TREE_NAME})
    format, contents = format_for(f"output.{kind}"), Contents()
    contents.xarray = source.xarray
    if kind == "h5" and source.groups:
        contents.xarray = {**source.xarray, "attr_groups": source.groups}
    for name, array in source.arrays.items():
        contents.add_stored(name, array)
    try:
        attrs = check_attrs(source.attrs)
        for name, labels in source.labels.items():
            with naming(name.__repr__):
                contents.label(name, *labels)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"{error}. Or pass --drop-attrs.") from None
    lone = source.lone or not format.holds_mappings
    manifest = contents.plan(format, _rounding(source, compression), None, lone, attrs)
    return lambda file, call: contents.write(file, format, manifest, call), contents.raw_bytes


def _rounding(source: ConvertSource, compression: Compression) -> CompressionOptions:
    if not compression.is_lossy:
        return CompressionOptions(compression)
    floats = {name for name, array in source.arrays.items() if float_format(array.dtype)}
    if floats <= source.exact:
        raise UnsupportedError(
            "there are no floats to round here, since coordinates stay exact, as do arrays with a "
            f"{FORBIDS_ROUNDING}: drop {_lossy_options(compression)}"
        )
    unrounded = {name: {"keep_bits": None, "abs_error": None} for name in floats & source.exact}
    return CompressionOptions(compression, unrounded)


def _lossy_options(compression: Compression) -> str:
    given = {"--keep-bits": compression.keep_bits, "--abs-error": compression.abs_error}
    return " and ".join(option for option, value in given.items() if value is not None)


def _flat_metadata(source: ConvertSource, kind: str) -> Attrs:
    """Only safetensors has any, where an array's attribute gets a name such as "x/units"."""
    if source.drop_attrs:
        return Attrs()
    if named := [name for name, labels in source.labels.items() if labels.dims]:
        raise UnsupportedError(
            f"a .{kind} file holds no names of axes, but {source.path} has them for "
            f"{some_of(named)}: pass --drop-attrs, or write .h5"
        )
    owners = {name: labels.attrs for name, labels in source.labels.items()}
    attrs = joined_attrs(source.path, source.attrs, owners)
    lost = [n for n, value in attrs.items() if kind != "safetensors" or not isinstance(value, str)]
    if lost:
        limit = "only attributes that are text" if kind == "safetensors" else "no attributes"
        raise UnsupportedError(
            f"a .{kind} file holds {limit}, but {source.path} has {some_of(lost)}: "
            "pass --drop-attrs, or write .h5"
        )
    return attrs


def _write_flat(
    arrays: dict[str, AnyArray],
    metadata: Attrs,
    kind: str,
    level: int | None,
    file: LocalFile,
    call: Call,
) -> None:
    streams = [
        exporting.Stream(name, array.shape, array.dtype, partial(_pieces, array.values, call))
        for name, array in arrays.items()
    ]
    with fetching_ahead((a.values, everything(a.values.grid.shape)) for a in arrays.values()):
        if kind == "npy":
            exporting.write_npy(file, streams[0])
        elif kind == "npz":
            exporting.write_npz(file, streams, level)
        else:
            exporting.write_safetensors(file, streams, metadata)


def _pieces(array: StoredArray, call: Call) -> Iterator[memoryview]:
    return (part.data for part in stream_bytes(array.for_a_pass_by_rows(), call))
