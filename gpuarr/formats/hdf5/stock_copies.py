"""The copies of the manifest's attributes that stock readers see."""

import contextlib
import json
from typing import Any

import numpy as np

from gpuarr.formats.arrays import Attrs, as_attrs
from gpuarr.formats.group_attrs import split_attrs
from gpuarr.formats.hdf5.scales import RESERVED_ATTRS
from gpuarr.formats.manifest import Manifest
from gpuarr.formats.sparse_spec import SparseSpec

Copy = bytes | np.ndarray  # bytes are UTF-8 text

SPARSE_MARKS = ("encoding-type", "encoding-version", "shape")
_MOST_AXES = 32
_MOST_PADDED_BYTES = 1 << 20


def file_copies(attrs: dict[str, Any]) -> dict[str, Copy]:
    return {name: _copy(attrs[name], value) for name, value in as_attrs(attrs).typed().items()}


def group_copies(manifest: Manifest) -> dict[str, dict[str, Copy]]:
    """Those of the file's attributes, by the group that shows them. The root's name is empty."""
    owned = split_attrs(as_attrs(manifest.attrs), manifest.attr_groups)
    return {
        group: array_copies(attrs, None) if group else file_copies(attrs)
        for group, attrs in owned.items()
    }


def array_copies(attrs: Attrs, dtype: np.dtype | None) -> dict[str, Copy]:
    """Without those that stock readers would take for part of a dimension scale."""
    copies = file_copies(attrs.without(RESERVED_ATTRS))
    if attrs.get("CLASS") == "DIMENSION_SCALE":
        del copies["CLASS"]
    if "_FillValue" in copies and dtype is not None:
        copies["_FillValue"] = _as_fill_value(copies["_FillValue"], dtype)
    return copies


def sparse_marks(spec: SparseSpec) -> dict[str, Copy]:
    """Those of anndata, so that it reads the matrix."""
    marks = f"{spec.form}_matrix".encode(), b"0.1.0", np.array(spec.shape, "<i8")
    return dict(zip(SPARSE_MARKS, marks, strict=True))


def _copy(value: Any, typed: Any) -> Copy:
    """Numbers are numbers, text is text, and all else is JSON."""
    if isinstance(value, str):
        return bytes(typed) if isinstance(typed, bytes) else value.encode(errors="replace")
    if isinstance(value, list) and {type(item) for item in value} == {str}:
        texts = [text.encode(errors="replace") for text in value]
        width = max(2, *map(len, texts))
        if width * len(texts) <= _MOST_PADDED_BYTES:
            return np.array(texts, f"S{width}")
    numbers = np.asarray(typed) if isinstance(typed, np.generic | np.ndarray) else _numbers(value)
    if numbers is None or numbers.dtype.kind not in "biuf":
        return json.dumps(value).encode()
    has_a_type = numbers.ndim <= _MOST_AXES and all(numbers.shape[1:])
    return numbers if has_a_type else json.dumps(value).encode()


def _numbers(value: Any) -> np.ndarray | None:
    """None unless it is a number, or lists of them that one array holds exactly."""
    if not isinstance(value, list):
        return np.array(value) if isinstance(value, int | float) else None
    with contextlib.suppress(ValueError, OverflowError, RuntimeError):
        items = np.array(value, object).ravel().tolist()
        if items and all(isinstance(item, int | float) for item in items):
            array = np.array(value)
            pairs = zip(items, array.ravel().tolist(), strict=True)
            if all(isinstance(item, float) or item == stored for item, stored in pairs):
                return array
    return None


def _as_fill_value(copy: Copy, dtype: np.dtype) -> Copy:
    """NetCDF wants the array's own type. A float may be rounded to it, as the values were."""
    if isinstance(copy, bytes):
        return np.array(copy, dtype) if dtype.kind == "S" and len(copy) <= dtype.itemsize else copy
    if dtype.kind not in "iuf" or copy.dtype.kind not in "iuf":
        return copy
    with np.errstate(all="ignore"):
        cast = copy.astype(dtype.newbyteorder("="))
    if dtype.kind == "f":
        return cast if (np.isinf(cast) == np.isinf(copy)).all() else copy
    return cast if cast.tolist() == copy.tolist() else copy
