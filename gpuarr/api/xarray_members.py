"""An xarray object taken apart into variables, by the names that they get in a file.

What dims and attributes cannot say goes into notes in the manifest, which `xarray_backend` reads.
docs/format.md lists them.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray
from xarray.conventions import CF_RELATED_DATA
from xarray.indexes import PandasIndex, PandasMultiIndex

from gpuarr.api.typed_attrs import split_attrs, to_note
from gpuarr.api.xarray_values import Stored
from gpuarr.devices import intake
from gpuarr.errors import naming
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import DTYPE_ATTRIBUTE, LONE_NAME, MANIFEST_NAME, check_attrs

# xarray's own names, by which `open_dataarray` knows a DataArray in a file.
UNNAMED, NAME_ATTRIBUTE = "__xarray_dataarray_variable__", "__xarray_dataarray_name__"
TIME_ENCODING = ("units", "calendar")


class _Group(NamedTuple):
    variables: dict[str, xarray.Variable]
    coordinates: list[str]  # of those variables
    indexes: list[Any]  # notes on those that xarray would not make by itself


class Member(NamedTuple):
    variable: xarray.Variable
    notes: dict[str, Any]
    coordinates: list[str]  # for its attribute of that name

    @property
    def is_coordinate(self) -> bool:
        return "coordinate" in self.notes

    def labels(self, stored: Stored) -> Labels:
        encoding, added = self.variable.encoding, dict(stored.added)
        # With decode_coords="all", xarray keeps these among the encoding.
        for key in encoding.keys() & CF_RELATED_DATA - self.variable.attrs.keys():
            added[key] = str(encoding[key])
        attrs, notes = _attrs_and_notes(self.variable.attrs, added, self.coordinates)
        if of_times := {key: str(encoding[key]) for key in TIME_ENCODING if key in encoding}:
            notes["encoding"] = of_times
        notes = self.notes | notes | dict(stored.notes)
        return Labels(self.variable.dims or None, check_attrs(attrs), notes)


class Members(dict[str, Member]):
    def __init__(self) -> None:
        self.attrs: dict[str, Any] = {}  # the file's
        self.notes: dict[str, Any] = {"groups": {}}

    def add_whole(self, x: Any) -> None:
        if isinstance(x, xarray.DataTree):
            for name, node in x.subtree_with_keys:
                group = _take_apart(node.to_dataset(inherit=node is x))
                self._add_group("" if node is x else name, group, node.attrs, {})
        elif isinstance(x, xarray.Dataset):
            self._add_group("", _take_apart(x), x.attrs, {})
        else:
            x = xarray.DataArray(x)
            main = UNNAMED if LONE_NAME in {*x.coords, *x.dims} else LONE_NAME
            self.notes |= {"main": main, "name": to_note({"name": x.name})}
            added = {NAME_ATTRIBUTE: x.name} if isinstance(x.name, str) else {}
            self._add_group("", _take_apart(x.to_dataset(name=main)), {}, added)

    def add_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add a mapping's DataArrays, with their coordinates beside them. Returns the rest."""
        rest = {name: value for name, value in values.items() if not intake.is_xarray(value)}
        groups: dict[str, _Group] = {}
        for name in (name for name in values if name not in rest):
            path, _, leaf = name.rpartition("/")
            with naming(name.__repr__):
                group = groups.setdefault(path, _Group({}, [], []))
                _merge(group, leaf, xarray.DataArray(values[name]))
        for path, group in groups.items():
            for leaf in group.coordinates:
                name = f"{path}/{leaf}" if path else leaf
                if name in rest and not _has_values(group.variables[leaf], rest.pop(name)):
                    raise _clash(leaf)
            self._add_group(path, group, {}, {})
        return rest

    def _add_group(
        self, path: str, group: _Group, attrs: Mapping[Any, Any], added: dict[str, Any]
    ) -> None:
        prefix, (variables, coordinates, indexes) = f"{path}/" if path else "", group
        listed = _coordinate_lists(variables, coordinates)
        for name, variable in variables.items():
            if prefix + name in self:
                raise ValueError(f"two groups have a variable at {prefix + name!r}: rename one")
            notes: dict[str, Any] = {"dtype": _dtype_name(variable)}
            if name in coordinates:
                notes["coordinate"] = True
            if "/" in name:
                notes["name"] = name
            self[prefix + name] = Member(variable, notes, listed[name])
        attrs, notes = _attrs_and_notes(attrs, added, listed[""])
        self.attrs |= {f"{prefix}{n}" if path else n: value for n, value in attrs.items()}
        self.notes["groups"][path] = {**notes, "indexes": indexes} if indexes else notes


def _dtype_name(variable: xarray.Variable) -> str | None:
    """Only where the stored values may have another dtype."""
    dtype = variable.dtype
    if not isinstance(dtype, np.dtype) or dtype.kind not in "OTM":
        return None
    return dtype.str if dtype.kind == "M" else dtype.kind


def _attrs_and_notes(
    attrs: Mapping[Any, Any], added: Mapping[str, Any], coordinates: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`added` are for NetCDF's readers. They take the place of the user's own of those names."""
    # Another engine shows gpuarr's own bookkeeping among them.
    attrs = {name: attrs[name] for name in attrs if name not in (MANIFEST_NAME, DTYPE_ATTRIBUTE)}
    if coordinates and "coordinates" not in attrs:
        added = {**added, "coordinates": " ".join(coordinates)}
    displaced = {name: attrs[name] for name in added if name in attrs}
    values, types = split_attrs({name: attrs[name] for name in attrs if name not in added})
    notes = {"types": types, "added": added, "displaced": displaced and to_note(displaced)}
    return {**values, **added}, {key: note for key, note in notes.items() if note}


def _take_apart(dataset: xarray.Dataset) -> _Group:
    for name in (*dataset.variables, *dataset.dims):
        if not isinstance(name, str):
            raise TypeError(f"{name!r} is not a string, so it cannot be a name: use rename()")
    variables, notes = {str(name): each for name, each in dataset.variables.items()}, []
    for index, coordinates in dataset.xindexes.group_by_index():
        names = list(coordinates)
        if type(index) is PandasMultiIndex:
            tuples = variables.pop(str(index.dim))
            notes.append({"levels": list(index.index.names), **to_note(tuples.attrs)})
        elif type(index) is not PandasIndex:
            raise TypeError(
                f"the coordinates {names} have a {type(index).__name__}, which cannot be stored: "
                f"keep their values alone with drop_indexes({names})"
            )
        elif names != [index.dim]:
            notes.append({"coordinate": names[0]})
    return _Group(variables, [str(name) for name in dataset.coords if name in variables], notes)


def _merge(group: _Group, name: str, array: xarray.DataArray) -> None:
    more = _take_apart(array.to_dataset(name=UNNAMED))
    for key, variable in [(name, more.variables.pop(UNNAMED)), *more.variables.items()]:
        if key in group.variables and not group.variables[key].identical(variable):
            raise _clash(key)
        group.variables.setdefault(key, variable)
    group.coordinates.extend([key for key in more.coordinates if key not in group.coordinates])
    group.indexes.extend([note for note in more.indexes if note not in group.indexes])


def _has_values(coordinate: xarray.Variable, value: Any) -> bool:
    is_plain = isinstance(value, np.ndarray | list) and np.shape(value) == coordinate.shape
    return is_plain and coordinate.equals(xarray.Variable(coordinate.dims, value))


def _clash(coordinate: str) -> ValueError:
    return ValueError(
        f"the coordinate {coordinate!r} differs from another array of that name. Put each "
        'DataArray in a group of its own, with names such as "a/values" and "b/values", or give '
        "x.variable to leave its coordinates out."
    )


def _coordinate_lists(
    variables: Mapping[str, xarray.Variable], coordinates: list[str]
) -> dict[Hashable, list[str]]:
    """For each variable's `coordinates` attribute. The group's, under "", has those left over."""
    others = {n: set(variables[n].dims) for n in coordinates if variables[n].dims != (n,)}
    listed: dict[Hashable, list[str]] = {name: [] for name in variables}
    for name in variables.keys() - coordinates:
        dims = set(variables[name].dims)
        listed[name] = [other for other in others if others[other] <= dims]
    used = {other for names in listed.values() for other in names}
    return listed | {"": [other for other in others if other not in used]}
