"""A dataset's header."""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuarr.engines.spec import ArraySpec, shared
from gpuarr.formats import frames
from gpuarr.formats.hdf5.structures import chunk_index
from gpuarr.formats.hdf5.structures.attributes import (
    SCALAR_SPACE,
    Value,
    only_attribute,
    write_attributes,
)
from gpuarr.formats.hdf5.structures.headers import (
    UNDEFINED,
    Output,
    bytes_for,
    message,
    object_header,
)
from gpuarr.formats.hdf5.structures.types import encode_type
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE
from gpuarr.layout.grid import Shape

_SPACE, _TYPE, _FILL, _LAYOUT, _FILTERS = 1, 3, 5, 8, 11  # messages
_DEFLATE, _SHUFFLE, _FLETCHER32, _BLOSC2 = 1, 2, 3, 32026  # filters
_CONSTANT = _OPTIONAL = _BLOSC2_REVISION = 1


class Filter(NamedTuple):
    number: int
    name: bytes  # empty for HDF5's own
    flags: int
    values: tuple[int, ...]


def filters_for(spec: ArraySpec) -> list[Filter]:
    """With the values that each filter would fill in."""
    fletcher, item_bytes = Filter(_FLETCHER32, b"", 0, ()), spec.dtype.itemsize
    if spec.encoding == "deflate":
        shuffle = Filter(_SHUFFLE, b"", _OPTIONAL, (item_bytes,))
        level = frames.stock_level(spec)
        return [shuffle, Filter(_DEFLATE, b"", _OPTIONAL, (level,)), fletcher]
    sizes = spec.layout.block_bytes, item_bytes, spec.declared_chunk_bytes
    coding = frames.stock_level(spec), 1, frames.CODEC_IDS[spec.compression.codec]
    shape = (len(spec.chunks), *spec.declared_chunks) if len(spec.chunks) > 1 else ()
    values = _BLOSC2_REVISION, *sizes, *coding, *shape
    return [Filter(_BLOSC2, b"blosc2\0", _OPTIONAL, values), fletcher]


def inner_limits(spec: ArraySpec) -> Shape:
    """The maximum shape, beyond axis 0. HDF5 refuses a chunk that is larger."""
    axes = zip(spec.shape[1:], spec.declared_chunks[1:], strict=True)
    return tuple(max(size, extent) if size else 0 for size, extent in axes)


def write_dataset(
    out: Output, spec: ArraySpec, places: list[int], attrs: Mapping[str, Value] = {}
) -> int:
    """`places` has the offset and the size of each chunk in turn. Returns the address."""
    messages, layout, dtype_name = _description(spec)
    alike = None if attrs else only_attribute(DTYPE_ATTRIBUTE, dtype_name)
    messages += alike or write_attributes(out, {DTYPE_ATTRIBUTE: dtype_name, **attrs})
    if spec.encoding == "scalar":
        assert all(places)
        layout += struct.pack("<2Q", *places)
    elif places:
        index = chunk_index.write_chunk_index(out, places, spec.declared_chunk_bytes)
        layout += index.to_bytes(8, "little")
    else:
        layout += UNDEFINED.to_bytes(8, "little")
    return out.write(object_header(messages + message(_LAYOUT, layout)))


def write_empty_dataset(out: Output, length: int, attrs: Mapping[str, Value]) -> int:
    """A flat one that cannot grow, and takes no room for its values. Returns the address."""
    dtype = np.dtype("<f4")
    typed, dtype_name = _describe_dtype(dtype, repr(dtype))
    messages = [
        message(_SPACE, struct.pack("<4BQ", 2, 1, 0, 1, length)),
        message(_FILL, b"\3\x0a", _CONSTANT),
        typed,
        write_attributes(out, {DTYPE_ATTRIBUTE: dtype_name, **attrs}),
        message(_LAYOUT, struct.pack("<BB2Q", 3, 1, UNDEFINED, length * dtype.itemsize)),
    ]
    return out.write(object_header(b"".join(messages)))


@shared
def _description(spec: ArraySpec) -> tuple[bytes, bytes, bytes]:
    """The other messages, the layout's up to its address, and the dtype's name."""
    typed, dtype_name = _describe_dtype(spec.dtype, repr(spec.dtype))
    rank = len(spec.shape)
    if spec.encoding == "scalar":  # its room is made late, and never filled; it is contiguous
        fill = message(_FILL, b"\3\x0a", _CONSTANT)
        return message(_SPACE, SCALAR_SPACE) + fill + typed, b"\3\1", dtype_name
    limits = UNDEFINED, *inner_limits(spec)
    space = struct.pack(f"<4B{2 * rank}Q", 2, rank, 1, 1, *spec.shape, *limits)
    filters = filters_for(spec)
    pipeline = bytes([2, len(filters)])
    for number, name, flags, values in filters:
        named = struct.pack("<H", len(name)) if name else b""
        pipeline += struct.pack("<H", number) + named
        pipeline += struct.pack(f"<HH{len(name)}s{len(values)}I", flags, len(values), name, *values)
    extents = *spec.declared_chunks, spec.dtype.itemsize
    width = bytes_for(max(extents))
    layout = bytes([4, 2, 0, rank + 1, width])
    layout += b"".join(extent.to_bytes(width, "little") for extent in extents)
    constant = message(_FILL, b"\3\x0b", _CONSTANT) + message(_FILTERS, pipeline, _CONSTANT)
    return message(_SPACE, space) + constant + typed, layout + chunk_index.PARAMETERS, dtype_name


@lru_cache(64)
def _describe_dtype(dtype: np.dtype, shown: str) -> tuple[bytes, bytes]:
    """Its message and its name. `shown` tells apart records that differ only in alignment."""
    return message(_TYPE, encode_type(dtype), _CONSTANT), str(dtype).encode()
