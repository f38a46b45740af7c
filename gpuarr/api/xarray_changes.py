"""xarray's objects in a Writer and an editor, where the file may have their coordinates already."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray

from gpuarr.api.arrays import Array
from gpuarr.api.compression_options import CompressionOptions
from gpuarr.api.file import File
from gpuarr.api.from_xarray import XarrayContents
from gpuarr.api.planning import Contents
from gpuarr.api.writer_options import WriterOptions
from gpuarr.api.xarray_members import TIME_ENCODING, Member, Members
from gpuarr.api.xarray_values import counted_dates, holds_cftime, to_store
from gpuarr.changing.casting import cast_exactly
from gpuarr.changing.table import Table
from gpuarr.devices import intake
from gpuarr.devices.memory import Memory
from gpuarr.devices.placement import Placement
from gpuarr.errors import naming
from gpuarr.formats.labels import Labels, beside, no_labels
from gpuarr.formats.manifest import Manifest, check_array_names
from gpuarr.formats.xarray_notes import EPOCH, attrs_for
from gpuarr.pipeline.call import Settings

_MEANING = ("units", "calendar", "scale_factor", "add_offset")  # of a variable's numbers
_WITHOUT = "or leave it out with drop_vars()"


def for_editor(file: Any, name: str, value: Any) -> tuple[Contents, Contents]:
    """The array that is assigned, and those of its coordinates that the file lacks."""
    leaf, members = name.rpartition("/")[2], Members()
    members.add_among({name: xarray.DataArray(value).drop_vars(leaf, errors="ignore")})
    member = members.pop(name)
    for other in list(members):
        file._check_name(other)
        if other in file:
            _check_coordinate(other, file[other], members.pop(other).variable)
    if name in file and "coordinate" in file[name]._labels().xarray:
        member.notes["coordinate"] = True
    values, coordinates = XarrayContents(file._format), XarrayContents(file._format)
    values.add_members({name: member}, as_given=True)
    coordinates.add_members(members)
    groups = dict(file._open().xarray.get("groups", {}))
    for path, notes in members.notes["groups"].items():
        if added := [index for index in notes.get("indexes", ()) if _is_new(index, name, members)]:
            old = groups.get(path, {})
            groups[path] = {**old, "indexes": [*old.get("indexes", ()), *added]}
            coordinates.xarray = {"groups": groups}
    return values, coordinates


def _is_new(index: Mapping[str, Any], name: str, added: Members) -> bool:
    return any(beside(name, leaf) in added for leaf in index.get("levels") or [index["coordinate"]])


def _check_coordinate(name: str, array: Array, given: xarray.Variable) -> None:
    values = array.read(device="cpu")
    values = np.array(values, object) if isinstance(values, list) else values
    dims = (*given.dims, "characters")[: values.ndim]
    if len(dims) == values.ndim and (array.dims or dims)[: given.ndim] == given.dims:
        stored = xarray.Variable(dims, values)
        if stored.equals(given) or _decoded(stored, array._labels(), given).equals(given):
            return
    raise ValueError(
        f"the coordinate {name!r} differs from the file's array of that name: align the two with "
        f"reindex(), {_WITHOUT}"
    )


def _decoded(stored: xarray.Variable, labels: Labels, like: xarray.Variable) -> xarray.Variable:
    """The file may have it as NetCDF does, with one more axis for text, or counts for times."""
    if stored.dtype.kind == "S" and not labels.xarray.get("bytes"):
        stored.attrs = {"_Encoding": "utf-8"} if stored.ndim > like.ndim else {}
    elif stored.dtype.kind in "iuf" and like.dtype.kind in "OMm":
        stored.attrs = {key: labels.attrs[key] for key in TIME_ENCODING if key in labels.attrs}
    dates = xarray.coders.CFDatetimeCoder(use_cftime=like.dtype.kind == "O")
    dataset = xarray.Dataset({"it": stored})
    return xarray.decode_cf(dataset, decode_times=dates, decode_timedelta=True).variables["it"]


class XarrayRows:
    """A Writer's batches. The coordinates along their first axis grow, and the others stay."""

    def __init__(self, options: WriterOptions) -> None:
        self._path, self._format = options.path, options.format
        self._lossless = CompressionOptions(options.compression.common.lossless())
        self._fixed: dict[str, xarray.Variable] = {}
        # What the first batch of a file brings besides its rows:
        self.labels: dict[str, Labels] = {}
        self.attrs: dict[str, Any] = {}
        self.constants = Manifest((), False, {})
        self.sources: list[Memory] = []  # of the constants

    def take(self, batch: Any, table: Table) -> dict[str, Any]:
        """Returns the rows of each array that grows."""
        members, rows = Members(), {}
        has_one_array = len(table.row_types) == 1 and "main" not in table.manifest.xarray
        if has_one_array and not intake.is_mapping(batch):
            batch = dict.fromkeys(table.row_types, batch)
        if intake.is_xarray(batch):
            members.add_whole(batch)
            data = [name for name in members if not members[name].is_coordinate]
        else:
            rows = members.add_among(batch)
            data = [name for name in members if name in batch]
        axes = {beside(name, str(dim)) for name in data for dim in members[name].variable.dims[:1]}
        fixed = {}
        for name in [name for name in members if name not in data]:
            if not _runs_along(axes, name, members[name].variable.dims):
                fixed[name] = members.pop(name)
        if not table.row_types:
            self._start(members, fixed, table)
        else:
            _check_names(members.keys() | rows.keys(), axes, table)
        for name, member in fixed.items():
            self._check_fixed(name, member.variable, table)
        for name, member in members.items():
            with naming(name.__repr__):
                if _runs_along(axes, name, member.variable.dims[1:]):
                    raise ValueError("only its first axis can grow: transpose() the batch")
                rows[name] = self._rows(name, member, table)
        return rows

    def _start(self, growing: Members, fixed: dict[str, Member], table: Table) -> None:
        if not self._format.holds_mappings and len(growing) + len(fixed) > 1:
            raise ValueError(f"{self._path}: a .b2nd file holds one array. Use .h5, or x.variable.")
        new = {name: fixed[name] for name in fixed if name not in table.manifest.names}
        check_array_names([*table.manifest.names, *new, *growing])
        self._fixed = {name: member.variable.copy() for name, member in new.items()}
        self.labels, self.attrs = {}, growing.attrs
        contents = XarrayContents(self._format)
        contents.add_members(new)
        contents.xarray = growing.notes
        if table.manifest.arrays:
            growing.notes.pop("main", None)  # or `load` would hide the arrays that were there
        self.constants = contents.plan(self._format, self._lossless, None, False, {})
        self.sources = list(contents.parts.values())

    def _check_fixed(self, name: str, given: xarray.Variable, table: Table) -> None:
        if name not in self._fixed and name in table.manifest.shapes:
            placement, settings = Placement.parse("cpu"), Settings.parse("cpu", None)
            with File(self._path, placement, True, settings) as file:
                _check_coordinate(name, file[name], given)
            self._fixed[name] = given.copy()
        if name not in self._fixed or not self._fixed[name].equals(given):
            raise ValueError(
                f"the coordinate {name!r} does not grow, so it must be as in the first batch: "
                f"give it a value for each row, {_WITHOUT}"
            )

    def _rows(self, name: str, member: Member, table: Table) -> Any:
        variable = member.variable.compute()
        if name in table.row_types:
            return _as_stored(variable, table.manifest.labels.get(name, no_labels()), name, table)
        if member.is_coordinate and variable.dtype.kind == "U" and variable.ndim == 1:
            variable = variable.astype(object)  # a later batch may have longer text
        stored = to_store(variable, keep_text=True)
        # Later batches may have missing times, or finer dates.
        if variable.dtype.kind in "mM":
            stored = stored._replace(added=attrs_for(variable.dtype))
        elif holds_cftime(variable):
            stored = counted_dates(variable.to_numpy(), {"units": f"microseconds since {EPOCH}"})
        self.labels[name] = member.labels(stored)
        is_list = variable.ndim == 1 and stored.values.dtype.kind in "OT"
        return stored.values.tolist() if is_list else stored.values


def _runs_along(axes: set[str], name: str, dims: Iterable[Any]) -> bool:
    return any(beside(name, str(dim)) in axes for dim in dims)


def _check_names(names: set[str], axes: set[str], table: Table) -> None:
    if extra := names - table.row_types.keys():
        raise ValueError(f"the file has no rows of {min(extra)!r}: start a new file, {_WITHOUT}")
    for name, labels in table.manifest.labels.items():
        if name not in names and _runs_along(axes, name, labels.dims or ()):
            raise ValueError(f"{name!r} must grow too, along its first axis: add it to the batch")


def _as_stored(variable: xarray.Variable, labels: Labels, name: str, table: Table) -> Any:
    """Its values in the form of the rows that the file has."""
    kind, dtype, inner = table.row_types[name]
    dims = (labels.dims or variable.dims)[: variable.ndim]
    if any(dim not in (None, given) for dim, given in zip(dims, variable.dims, strict=False)):
        raise ValueError(f"its dims are {variable.dims}, not {dims}: transpose() or rename() it")
    for key in variable.attrs.keys() & _MEANING:
        has = labels.attrs.typed().get(key, variable.attrs[key])
        if key not in labels.xarray.get("added", ()) and np.any(has != variable.attrs[key]):
            raise ValueError(f"its {key} is {variable.attrs[key]!r}, not {has!r}: convert it")
    if kind != "dense":
        return variable.to_numpy().tolist()
    if "text_length" in labels.xarray and variable.dtype.kind in "OSTU":
        return _characters(variable, labels.xarray["text_length"], inner[-1])
    if dtype.kind in "mM":
        return cast_exactly(variable.to_numpy(), dtype)
    if "units" in labels.attrs and (variable.dtype.kind == "M" or holds_cftime(variable)):
        encoding = {key: labels.attrs[key] for key in TIME_ENCODING if key in labels.attrs}
        return counted_dates(variable.to_numpy(), {**encoding, "dtype": dtype}).values
    return variable.data


def _characters(text: xarray.Variable, length: int, width: int) -> np.ndarray:
    given = to_store(text, keep_text=False).values
    is_long = any(len(item) > length for item in text.to_numpy().flat)
    if is_long or given.dtype != "S1" or given.shape[-1] > width:
        raise ValueError(
            "it has longer text than the file has room for: save the file again, joined with "
            "this batch by xarray.concat"
        )
    padded = np.zeros((*text.shape, width), "S1")
    padded[..., : given.shape[-1]] = given
    return padded
