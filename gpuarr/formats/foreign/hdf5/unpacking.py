"""The CF conventions for packed and missing values, which give the same arrays as in xarray."""

from typing import Any

import numpy as np

from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import ArrayView, Attrs, StoredArray
from gpuarr.layout.grid import CHUNK_BYTES
from gpuarr.layout.selection import Selection

_MISSING = ("_FillValue", "missing_value")
_PACKING = ("scale_factor", "add_offset", "_Unsigned", *_MISSING)
_BOUNDS = ("valid_range", "valid_min", "valid_max")
_OPPOSITE_BOUND = {"valid_min": "valid_max", "valid_max": "valid_min"}
ATTRIBUTES = (*_PACKING, *_BOUNDS, "dtype")


class Unpacked(ArrayView):
    """The values that a variable's stored numbers stand for."""

    def __init__(self, stored: StoredArray, attrs: dict[str, np.ndarray]) -> None:
        """Each attribute is a flat array, whose dtype bears on that of the values."""
        self._attrs = attrs
        self._scale = _number(stored, attrs, "scale_factor")
        self._offset = _number(stored, attrs, "add_offset")
        marks = [mark for name in _MISSING for mark in attrs.get(name, ())]
        marks = [mark for mark in marks if not (isinstance(mark, np.floating) and np.isnan(mark))]
        self._missing = [mark for mark in marks if isinstance(mark, np.number)]

        kind: str = stored.dtype.kind
        if kind != "f":
            kind = {"true": "u", "false": "i"}.get(_text(attrs, "_Unsigned"), kind)
        self._counts = np.dtype(f"{kind}{stored.dtype.itemsize}")
        self._is_scaled = self._scale is not None or self._offset is not None
        if self._is_scaled:
            dtype = _scaled_dtype(self._counts, self._scale, self._offset, bool(marks))
        elif marks and kind != "f":
            dtype = np.dtype("f4" if self._counts.itemsize <= 2 else "f8")
        elif kind != "f" and _text(attrs, "dtype") == "bool":
            dtype = np.dtype(bool)  # which NetCDF lacks, so xarray marks it
        else:
            dtype = self._counts
        super().__init__(stored, dtype=dtype)
        self.changes_values = self._is_scaled or bool(marks) or dtype != stored.dtype

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        base = self.base
        for part, box in base.cut(selection, max(1, CHUNK_BYTES // base.grid.chunk_bytes)):
            self._unpack(base.read_new(part), out[box].view(self.dtype))

    def attrs(self) -> Attrs:
        return self._describe(self.base.attrs())

    def details(self) -> dict[str, Any]:
        details = self.base.details()
        return details | {"attrs": self._describe(details["attrs"])}

    def _unpack(self, stored: np.ndarray, out: np.ndarray) -> None:
        counts = self._scale_into(stored, out)
        for mark in self._missing:
            is_missing = stored == mark
            if counts is not stored:  # writers give the mark with either sign
                is_missing |= counts == mark
            np.copyto(out, np.nan, where=is_missing)
        if self._missing and not self._is_scaled and self._counts in (np.int64, np.uint64):
            self._refuse_rounded(counts, out)

    def _refuse_rounded(self, counts: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):  # the largest integers round to beyond their type
            is_rounded = (out.astype(self._counts) != counts) | (out >= np.iinfo(self._counts).max)
        if (is_rounded & ~np.isnan(out)).any():
            raise UnsupportedError(
                f"{self.name!r} in {self.path} has integers that would be rounded as floats, which "
                "its missing values need: pass unpack=False to load, open or Dataset. For "
                "dask.load or convert, use a copy made by "
                "gpuarr.save(gpuarr.open(path, unpack=False), copy)"
            )

    def _describe(self, stored: Attrs) -> Attrs:
        """The attributes of the unpacked values, which nobody should unpack again."""
        applied = (*_PACKING, "dtype") if self.dtype == bool else _PACKING
        attrs = stored.without(applied)
        attrs_in_counts = [name for name in _BOUNDS if name in attrs and self._is_in_counts(name)]
        for name in attrs_in_counts:
            del attrs[name]
        for name in attrs_in_counts:
            bounds = np.empty_like(self._attrs[name], self.dtype)
            self._scale_into(self._attrs[name], bounds)
            is_reversed = self._scale is not None and self._scale < 0
            shown = _OPPOSITE_BOUND.get(name, name) if is_reversed else name
            attrs[shown] = np.sort(bounds).squeeze().tolist()
            attrs.dtypes = {**attrs.dtypes, shown: self.dtype.name}
        return attrs

    def _is_in_counts(self, name: str) -> bool:
        """CF has bounds in the stored type and units. Floats beside integers are in real units."""
        kind = self._attrs[name].dtype.kind if name in self._attrs else "O"
        return kind in "iu" or kind == self._counts.kind

    def _scale_into(self, stored: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Returns the stored numbers with the sign that they are meant to have."""
        counts = stored if stored.dtype.kind == self._counts.kind else stored.astype(self._counts)
        with np.errstate(all="ignore"):  # a mark for missing values may well overflow
            np.copyto(out, counts, casting="unsafe")
            if self._scale is not None:
                out *= self._scale
            if self._offset is not None:
                out += self._offset
        return counts


def _text(attrs: dict[str, np.ndarray], name: str) -> str:
    items = attrs.get(name, ())
    return "".join(i.decode(errors="replace") if isinstance(i, bytes) else str(i) for i in items)


def _number(stored: StoredArray, attrs: dict[str, np.ndarray], name: str) -> Any:
    if name not in attrs:
        return None
    if attrs[name].size != 1 or attrs[name].dtype.kind not in "iuf":
        raise UnsupportedError(
            f"{stored.name!r} in {stored.path} has the {name} {attrs[name].tolist()!s:.80}, which "
            "is not one number: load it with unpack=False, and scale it yourself"
        )
    return attrs[name][0]


def _scaled_dtype(counts: np.dtype, scale: Any, offset: Any, has_missing: bool) -> np.dtype:
    if offset is not None:
        both_single = scale is not None and scale.dtype == offset.dtype == np.float32
        needs_double = counts.kind != "f" and counts.itemsize == 4
        return np.dtype("f4" if both_single and not needs_double else "f8")
    if scale.dtype.kind == "f":
        return np.dtype(scale.dtype)
    # A whole factor keeps its own type in xarray, even where that cannot hold the values.
    if counts.kind != "f" and not has_missing:
        ends = [int(scale) * end for end in (np.iinfo(counts).min, np.iinfo(counts).max)]
        if np.iinfo(scale.dtype).min <= min(ends) and max(ends) <= np.iinfo(scale.dtype).max:
            return np.dtype(scale.dtype)
    return np.dtype("f8")
