"""In Zarr 3, xarray writes the `_FillValue` of floats as a little-endian double in base64."""

import base64
import contextlib
import struct
from typing import Any

import numpy as np

NAME = "_FillValue"


def encoded(attrs: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    if dtype.kind in "SUT" and NAME in attrs and "missing_value" not in attrs:
        # xarray would refuse the whole store. CF has this second name for it.
        return {"missing_value" if name == NAME else name: attrs[name] for name in attrs}
    if dtype.kind != "f" or not isinstance(attrs.get(NAME), int | float):
        return attrs
    return attrs | {NAME: base64.b64encode(struct.pack("<d", attrs[NAME])).decode()}


def decoded(attrs: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    if dtype.kind == "f" and isinstance(attrs.get(NAME), str):
        with contextlib.suppress(ValueError, struct.error):  # then it is another program's text
            (value,) = struct.unpack("<d", base64.b64decode(attrs[NAME], validate=True))
            return attrs | {NAME: value}
    return attrs
