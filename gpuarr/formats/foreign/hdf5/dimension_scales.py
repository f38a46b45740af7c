"""The names of a dataset's axes, from the attributes of HDF5's dimension scales and labels."""

from typing import Any

from gpuarr.formats.arrays import Attrs
from gpuarr.formats.labels import Dims, Labels


def labels_from(name: str, rank: int, attrs: Attrs, known: Dims | None = None) -> Labels:
    """Without the attributes that say no more than the dims. `known` has NetCDF's own."""
    dims: list[str | None] = list(known or [None] * rank)
    used = {"DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
    leaf = name.rpartition("/")[2]
    if attrs.get("CLASS") == "DIMENSION_SCALE" and rank:
        dims[0] = dims[0] or leaf
        used |= {"CLASS", "REFERENCE_LIST"}
        if attrs.get("NAME") in (leaf, ""):
            used.add("NAME")
    attached = _each_axis(attrs, "DIMENSION_LIST", rank)
    for axis, text in enumerate(_each_axis(attrs, "DIMENSION_LABELS", rank)):
        paths = attached[axis] if isinstance(attached[axis], list) else []
        leaves = [path.rpartition("/")[2] for path in paths if isinstance(path, str)]
        if len(leaves) > 1:
            used.discard("DIMENSION_LIST")
        dims[axis] = dims[axis] or next(iter(leaves), None)
        if text and dims[axis] is None and isinstance(text, str):
            dims[axis] = text
        elif text and text != dims[axis]:
            used.discard("DIMENSION_LABELS")
    if not any(dims):
        return Labels(None, attrs)
    return Labels(tuple(dims), attrs.without(used))


def _each_axis(attrs: Attrs, key: str, rank: int) -> list[Any]:
    """An array type adds axes that the dataset itself lacks."""
    found = attrs.get(key)
    return ((found if isinstance(found, list) else []) + [None] * rank)[:rank]
