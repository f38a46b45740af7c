"""An xarray variable's values, in a form that a file holds and NetCDF's readers understand."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import xarray
from xarray.core.indexing import ExplicitlyIndexed

from gpuarr.devices import intake
from gpuarr.devices.memory import LazyArray
from gpuarr.formats import limits
from gpuarr.formats.xarray_notes import EPOCH, attrs_for
from gpuarr.kinds.characters import to_characters
from gpuarr.layout.dtypes import check_storable
from gpuarr.layout.grid import Box


class Stored(NamedTuple):
    values: Any  # a Dask array, a LazyArray, or what `Contents.add` takes
    added: Mapping[str, Any] = MappingProxyType({})  # attributes for NetCDF's readers
    text_length: int | None = None  # if the values are characters
    notes: Mapping[str, Any] = MappingProxyType({})


def is_dask(values: Any) -> bool:
    return intake.is_a(values, "dask.array.Array")


def holds_cftime(values: Any) -> bool:
    if values.dtype != object or not values.size:
        return False
    return all(intake.is_a(item, "cftime.datetime") for item in np.asarray(values).flat)


def to_store(variable: xarray.Variable, *, keep_text: bool) -> Stored:
    """With `keep_text`, strings are stored as they would be outside xarray."""
    dtype = variable.dtype
    if not isinstance(dtype, np.dtype):
        raise TypeError(
            f"pandas' dtype {dtype} cannot be stored: convert it with astype(), such as to str. "
            "For times with a zone, take tz_convert(None) of the index."
        )
    if not all(isinstance(length, int) for length in variable.shape):
        raise ValueError("Dask does not know its shape: call compute_chunk_sizes() on its data")
    if dtype.kind in "OT":
        return _objects(variable.to_numpy(), keep_text)
    if dtype.kind in "SU" and not keep_text:
        return _text(variable.data)
    values = _on_disk(variable) or variable.data
    return Stored(values, attrs_for(dtype, has_gaps=dtype.kind in "mM" and _may_have_gaps(values)))


def coarsened(times: list[np.ndarray]) -> list[np.ndarray]:
    """In one unit that holds them exactly. Few readers of NetCDF know nanoseconds."""
    for unit, nanoseconds in (("s", 10**9), ("us", 10**3)):
        if not any((each[~np.isnat(each)].astype(np.int64) % nanoseconds).any() for each in times):
            return [each.astype(f"M8[{unit}]") for each in times]
    return times


def _may_have_gaps(times: Any) -> bool:
    return not isinstance(times, np.ndarray) or bool(np.isnat(times).any())


def _on_disk(variable: xarray.Variable) -> LazyArray | None:
    """A variable that xarray has not read yet stays so, and is copied a box at a time."""
    is_unread = isinstance(variable._data, ExplicitlyIndexed) and not variable._in_memory
    if not (is_unread and variable.ndim and variable.size):
        return None
    dtype = variable.dtype
    check_storable(dtype)

    def read(box: Box, out: np.ndarray) -> None:
        out[...] = variable[box].to_numpy().astype(dtype, casting="safe").view(out.dtype)

    unit = variable.encoding.get("preferred_chunks", {})
    is_known = all(isinstance(unit.get(dim), int) for dim in variable.dims)
    read_unit = tuple(map(unit.get, variable.dims)) if is_known else None
    return LazyArray(variable.shape, dtype, read, read_unit, on_workers=False)


def _text(text: Any) -> Stored:
    width = max(1, text.dtype.itemsize)  # which is also the most that UTF-8 can take
    if is_dask(text):
        characters = text.map_blocks(
            partial(to_characters, width=width),
            new_axis=text.ndim,
            chunks=(*text.chunks, (width,)),
            meta=np.empty((0,) * (text.ndim + 1), "S1"),
        )
    else:
        characters = to_characters(np.asarray(text))
    if text.dtype.kind == "S":
        return Stored(characters, {}, width, {"bytes": True})
    return Stored(characters, {"_Encoding": "utf-8"}, max(1, width // 4))


def _objects(values: np.ndarray, keep_text: bool) -> Stored:
    if holds_cftime(values):
        return _cftime(values)
    items = values.ravel().tolist()
    for kind in (str, bytes):
        if all(isinstance(item, kind) for item in items):
            if items and (keep_text or not _can_be_padded(items)):
                return Stored(values)
            fixed = np.array(items, kind).reshape(values.shape)
            return Stored(fixed) if keep_text else _text(fixed)
    if values.ndim == 1 and all(type(item) is np.ndarray for item in items):
        return Stored(values)
    kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    raise TypeError(
        f"it holds objects of type {kinds}, and gpuarr never pickles: convert it with astype(), "
        'or fill in missing text with fillna("")'
    )


def _can_be_padded(items: list[Any]) -> bool:
    """Padding would swallow a final NUL, and one long item would make all the others as long."""
    lengths = list(map(len, items))
    is_affordable = 4 * max(lengths) * len(items) <= limits.room(sum(lengths) + len(items))
    return is_affordable and not any(item[-1:] in ("\0", b"\0") for item in items)


def _cftime(dates: np.ndarray) -> Stored:
    if len({(date.calendar, date.has_year_zero) for date in dates.flat}) > 1:
        raise ValueError("its dates have different calendars: keep each in a variable of its own")
    units = f"seconds since {EPOCH}"
    if any(date.microsecond for date in dates.flat):
        # xarray's other engines take the counts for floats, which are exact for only 285 years.
        years = [date.year for date in dates.flat]
        units = f"microseconds since {max(1, (min(years) + max(years)) // 2):04}-01-01"
    return counted_dates(dates, {"units": units})


def counted_dates(dates: np.ndarray, encoding: Mapping[str, Any]) -> Stored:
    """As counts of CF's `units`, which must hold them exactly."""
    encoding = {"dtype": np.dtype(np.int64), **encoding}
    coder = xarray.coders.CFDatetimeCoder(use_cftime=dates.dtype.kind == "O")
    encoded = coder.encode(xarray.Variable("date", dates.ravel(), encoding=encoding))
    counts = encoded.copy(data=encoded.to_numpy().astype(encoding["dtype"]))
    counts.attrs["units"] = encoding["units"]
    decoded = coder.decode(counts).to_numpy()
    if list(map(_identity, decoded)) != list(map(_identity, dates.flat)):
        raise ValueError(
            f"{encoding['units']!r} cannot hold its dates exactly: round() them, or convert them "
            "with astype(str)"
        )
    return Stored(counts.to_numpy().reshape(dates.shape), counts.attrs, notes={"dtype": "cftime"})


def _identity(date: Any) -> tuple[Any, ...]:
    """cftime refuses to compare dates of different calendars, so those come first."""
    return getattr(date, "calendar", None), getattr(date, "has_year_zero", None), date
