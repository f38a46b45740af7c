"""An array's labels: the names of its axes, and its own attributes."""

import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpuarr.formats.arrays import Attrs
from gpuarr.layout.grid import Shape

Dims = tuple[str | None, ...]  # None for an axis that has no name
Scales = Mapping[str, Sequence[tuple[str, int]]]  # each HDF5 dimension scale's arrays and axes

# CF's attributes that list coordinates.
_COORDINATE_LISTS = ("coordinates", "bounds", "climatology")
_MISSING_VALUE_MARKS = ("_FillValue", "missing_value")
FORBIDS_ROUNDING = (
    "_FillValue or missing_value that is not NaN, or for abs_error a scale_factor above 1"
)


class Labels(NamedTuple):
    dims: Dims | None  # None if no axis has a name
    attrs: Attrs
    xarray: Mapping[str, Any] = {}  # JSON, for what only xarray needs to rebuild its variable

    def __bool__(self) -> bool:
        return bool(self.dims or self.attrs or self.xarray)

    def to_json(self) -> dict[str, Any]:
        entry = {"dims": self.dims, **self.attrs.to_json(), "xarray": self.xarray}
        return {key: value for key, value in entry.items() if value}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Labels":
        if not isinstance(entry, Mapping):
            raise TypeError(f"{entry!r:.80} are not labels")
        dims = tuple(entry["dims"]) if "dims" in entry else ()
        if not all(dim is None or isinstance(dim, str) for dim in dims):
            raise ValueError(f"{dims!r:.80} are not names of axes")
        return cls(dims or None, Attrs.from_json(entry), dict(entry.get("xarray", {})))


def no_labels() -> Labels:
    return Labels(None, Attrs())


def beside(name: str, leaf: str) -> str:
    """The path of `leaf` in the group that holds `name`."""
    group, slash, _ = name.rpartition("/")
    return group + slash + leaf


def in_sight_of(name: str, leaf: str) -> Iterable[str]:
    """Where NetCDF would look for `leaf`: in the group of `name`, and then in those around it."""
    while name:
        yield beside(name, leaf)
        name = name.rpartition("/")[0]


def _nearest(name: str, leaf: str, names: Container[str]) -> str:
    return next((path for path in in_sight_of(name, leaf) if path in names), "")


def axis_coordinates(labels: Mapping[str, Labels], shapes: Mapping[str, Shape]) -> set[str]:
    """The arrays that are named after a dimension and run along it, with or without dims."""
    found = set()
    for name, each in labels.items():
        for dim, length in zip(each.dims or (), shapes[name], strict=False):
            other = _nearest(name, dim or "", shapes)
            its_dims = labels[other].dims if other in labels else None
            if its_dims[0] == dim if its_dims else shapes.get(other) == (length,):
                found.add(other)
    return found


def coordinates(
    labels: Mapping[str, Labels], shapes: Mapping[str, Shape], file_attrs: Mapping[str, Any]
) -> set[str]:
    """Those of the axes, and those that attributes list as CF's conventions have it."""
    found = axis_coordinates(labels, shapes)
    found |= {name for name, each in labels.items() if each.xarray.get("coordinate")}
    owners = [(name, each.attrs) for name, each in labels.items()]
    for owner, attrs in [*owners, ("root", file_attrs)]:
        for listed in map(attrs.get, _COORDINATE_LISTS):
            # A name may itself hold spaces.
            for leaf in [listed, *listed.split()] if isinstance(listed, str) else ():
                found.add(_nearest(owner, leaf.lstrip("/"), shapes))
    return found - {""}


def forbids_rounding(attrs: Mapping[str, Any], has_abs_error: bool) -> bool:
    """A mark for missing values would be lost, and a scale would magnify an absolute error."""
    marks = (attrs[key] for key in _MISSING_VALUE_MARKS if key in attrs)
    if not all(isinstance(mark, float) and math.isnan(mark) for mark in marks):
        return True
    scale = attrs.get("scale_factor")
    return has_abs_error and isinstance(scale, int | float) and abs(scale) > 1


def never_rounded(
    labels: Mapping[str, Labels],
    names: Collection[str],
    file_attrs: Mapping[str, Any],
    has_abs_error: bool,
) -> set[str]:
    """A file's attribute "x/units" speaks for the array x, and its "units" for an only array."""
    found = {name for name, each in labels.items() if forbids_rounding(each.attrs, has_abs_error)}
    for key, value in file_attrs.items():
        owner, _, leaf = key.rpartition("/")
        if forbids_rounding({leaf: value}, has_abs_error):
            found.update(names if len(names) == 1 and not owner else [owner])
    return found.intersection(names)
