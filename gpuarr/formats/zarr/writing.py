"""What a Zarr 3 store can hold, and creating its groups and empty arrays."""

import json
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuarr.engines.spec import Compression
from gpuarr.errors import UnsupportedError
from gpuarr.formats.labels import Labels
from gpuarr.formats.sparse_spec import SparseSpec
from gpuarr.formats.zarr import fill_values
from gpuarr.formats.zarr.stores import MARKS, import_zarr
from gpuarr.layout import dtypes
from gpuarr.layout.grid import Shape

_MOST_NAME_BYTES = 255  # each part of a name is a folder
_BAD_NAME = re.compile(r"\.*|__.*|.*[\0\\\ud800-\udfff].*", re.DOTALL)
_AUTO_LEVEL = 2  # of Blosc, whose higher ones gain little for much more time


@dataclass(frozen=True)
class NewArray:
    name: str  # empty for the root of the store
    shape: Shape
    data_type: Any  # zarr-python's
    chunks: Shape
    labels: Labels


def data_type_of(name: str, dtype: np.dtype) -> Any:
    """Zarr's types have no byte order, and its records no padding, so values must be cast to it."""
    zarr = import_zarr()
    if _is_in_zarr(dtype):
        try:
            native = dtypes.replace_leaves(dtype, lambda leaf: leaf.newbyteorder("="))
            return zarr.dtype.parse_dtype(native, zarr_format=3)
        except ValueError:
            pass
    raise UnsupportedError(
        f"Zarr cannot hold {name!r}, whose dtype is {dtype}: pick the other arrays with --name, "
        "or write .h5"
    )


def _is_in_zarr(dtype: np.dtype) -> bool:
    """zarr-python would take these for plain bytes."""
    if dtype.names is not None:
        return bool(dtype.names) and all(_is_in_zarr(dtype[name]) for name in dtype.names)
    return not (dtype.subdtype or dtypes.is_extension(dtype))


def text_type(row_kind: str) -> Any:
    types = import_zarr().dtype
    return types.VariableLengthUTF8() if row_kind == "str" else types.VariableLengthBytes()


def sparse_marks(spec: SparseSpec) -> dict[str, Any]:
    """The attributes by which anndata knows the group of a matrix."""
    form = f"{spec.form}_matrix"
    return {"encoding-type": form, "encoding-version": "0.1.0", "shape": list(spec.shape)}


def check_names(arrays: Set[str], groups: Set[str]) -> None:
    for name in (*arrays, *groups):
        is_both = name in arrays and name in groups
        if is_both or not all(map(_is_good_part, name.split("/"))):
            raise UnsupportedError(
                f"Zarr cannot hold the name {name!r:.80}: rename it, pick the other "
                "arrays with --name, or write .h5"
            )


def _is_good_part(part: str) -> bool:
    if _BAD_NAME.fullmatch(part) or part in (*MARKS, ".zattrs", ".zmetadata"):
        return False
    return len(part.encode()) <= _MOST_NAME_BYTES


def check_attributes(owner: str, attrs: Mapping[str, Any]) -> None:
    for name, value in attrs.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UnsupportedError(
                f"Zarr cannot hold the attribute {name!r} of {owner or '/'!r}, since "
                f"{value!r:.60} is not JSON: pass --drop-attrs"
            ) from None


def create_group(folder: str, name: str, attrs: Mapping[str, Any]) -> None:
    zarr = import_zarr()
    store = zarr.storage.LocalStore(folder)
    zarr.create_group(store, path=name, zarr_format=3, attributes=dict(attrs))


def create_array(folder: str, array: NewArray, compression: Compression) -> Any:
    zarr = import_zarr()
    return zarr.create_array(
        zarr.storage.LocalStore(folder),
        name=array.name,
        shape=array.shape,
        dtype=array.data_type,
        chunks=array.chunks,
        compressors=_codecs(compression),
        dimension_names=array.labels.dims,
        attributes=fill_values.encoded(dict(array.labels.attrs), array.data_type.to_native_dtype()),
        zarr_format=3,
        # Or it would compare each chunk with the fill value, which -0.0 can equal.
        config={"write_empty_chunks": True},
    )


def _codecs(compression: Compression) -> list[Any]:
    """All are in Zarr's specification. The last one is a checksum."""
    codecs, codec = import_zarr().codecs, compression.codec
    if codec == "none":
        return [codecs.Crc32cCodec()]
    if codec == "gzip":
        return [codecs.GzipCodec(level=compression.level), codecs.Crc32cCodec()]
    name, level = ("zstd", _AUTO_LEVEL) if codec == "auto" else (codec, compression.level)
    return [codecs.BloscCodec(cname=name, clevel=level, shuffle="shuffle"), codecs.Crc32cCodec()]
