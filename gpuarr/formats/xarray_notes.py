"""The attributes that an xarray variable gets for NetCDF's readers, which depend on its dtype."""

from typing import Any

import numpy as np

from gpuarr.formats.labels import Labels

EPOCH = "1970-01-01"

_NOT_A_TIME = int(np.iinfo(np.int64).min)
_CF_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_ABOUT_DTYPE = ("units", "calendar", "dtype", "_FillValue", "_Encoding")


def attrs_for(dtype: np.dtype, has_gaps: bool = True) -> dict[str, Any]:
    """What CF and xarray call the integers that NumPy's times and booleans consist of."""
    if dtype.kind == "b":
        return {"dtype": "bool"}
    unit, count = np.datetime_data(dtype) if dtype.kind in "mM" else ("", 0)
    if unit not in _CF_UNITS or count != 1:
        return {}
    attrs: dict[str, Any] = {"units": _CF_UNITS[unit], "dtype": dtype.name}
    if dtype.kind == "M":
        attrs = {"units": f"{_CF_UNITS[unit]} since {EPOCH}", "calendar": "proleptic_gregorian"}
    return {**attrs, "_FillValue": _NOT_A_TIME} if has_gaps else attrs


def with_dtype(labels: Labels, dtype: np.dtype) -> Labels:
    """For values that replace those of another dtype, whose units would be wrong for them."""
    if not labels.xarray:
        return labels
    notes = {key: note for key, note in labels.xarray.items() if key not in ("bytes", "encoding")}
    notes["dtype"] = None
    dims = labels.dims[:-1] if notes.pop("text_length", None) and labels.dims else labels.dims
    added = dict(labels.xarray.get("added", {}))
    attrs = labels.attrs.without(added.keys() & _ABOUT_DTYPE)
    fresh = {name: value for name, value in attrs_for(dtype).items() if name not in attrs}
    attrs.update(fresh)
    notes["added"] = {name: added[name] for name in added if name not in _ABOUT_DTYPE} | fresh
    return Labels(dims or None, attrs, notes)
