"""From an xarray object to the arrays and labels of a new file.

What dims and attributes cannot say goes into notes in the manifest, which `xarray_backend` reads.
docs/format.md lists them.
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray
from xarray.conventions import CF_RELATED_DATA
from xarray.indexes import PandasIndex, PandasMultiIndex

from gpuarr.api import dask_blocks
from gpuarr.api.planning import Contents
from gpuarr.api.typed_attrs import split_attrs, to_note
from gpuarr.api.xarray_values import coarsened, is_dask, to_store
from gpuarr.devices import host, intake
from gpuarr.devices.memory import LazyArray, as_one_row
from gpuarr.engines.spec import Compression, plan_array
from gpuarr.errors import naming
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import (
    DTYPE_ATTRIBUTE,
    LONE_NAME,
    MANIFEST_NAME,
    Manifest,
    check_array_names,
    check_attrs,
)
from gpuarr.formats.registry import Format
from gpuarr.formats.writing import Builder
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.write import write_all

# xarray's own names, by which `open_dataarray` knows a DataArray in a file.
UNNAMED, NAME_ATTRIBUTE = "__xarray_dataarray_variable__", "__xarray_dataarray_name__"


class _Group(NamedTuple):
    variables: dict[str, xarray.Variable]
    coordinates: list[str]  # of those variables
    indexes: list[Any]  # notes on those that xarray would not make by itself


class XarrayContents(Contents):
    def __init__(self, format: Format, wait: bool) -> None:
        super().__init__()
        self._format, self._wait = format, wait
        self._attrs: dict[str, Any] = {}
        self._dask: dict[str, Any] = {}
        self._dims: dict[str, tuple[Any, ...]] = {}  # of the arrays that are not coordinates
        self._aliases: dict[Any, str] = {}
        self._lists: set[str] = set()  # `load` gives their flat objects as it does without xarray
        self.xarray = {"groups": {}}

    @property
    def is_lone(self) -> bool:
        return self.names == [self.xarray.get("main")]

    def add_whole(self, x: Any, path: object) -> None:
        x = xarray.DataArray(x) if isinstance(x, xarray.Variable) else x
        is_array = isinstance(x, xarray.DataArray)
        if not self._format.holds_mappings and (not is_array or x.coords):
            raise ValueError(
                f"{path}: a .b2nd file holds one array, so no Dataset and no coordinates. Save it "
                "as .h5, or give x.variable for a DataArray without its coordinates."
            )
        (x,) = self._computed_for_background([x])
        if is_array:
            main = UNNAMED if LONE_NAME in {*x.coords, *x.dims} else LONE_NAME
            self.xarray = {**self.xarray, "main": main, "name": to_note({"name": x.name})}
            self._aliases[x.name], self._lists = main, {main}
            added = {NAME_ATTRIBUTE: x.name} if isinstance(x.name, str) else {}
            self._add_group("", _take_apart(x.to_dataset(name=main)), {}, added)
        elif isinstance(x, xarray.DataTree):
            for name, node in x.subtree_with_keys:
                group = _take_apart(node.to_dataset(inherit=node is x))
                self._add_group("" if node is x else name, group, node.attrs, {})
        else:
            self._add_group("", _take_apart(x), x.attrs, {})
        check_array_names(self.names)
        if self.ragged and not self._format.holds_mappings:
            raise ValueError(f"{path}: a .b2nd file cannot hold ragged rows. Save them as .h5.")

    def add_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add a mapping's DataArrays, with their coordinates beside them. Returns the rest."""
        rest = {name: value for name, value in values.items() if not intake.is_xarray(value)}
        names = [name for name in values if name not in rest]
        arrays = self._computed_for_background([xarray.DataArray(values[name]) for name in names])
        groups: dict[str, _Group] = {}
        for name, array in zip(names, arrays, strict=True):
            path, _, leaf = name.rpartition("/")
            with naming(name.__repr__):
                _merge(groups.setdefault(path, _Group({}, [], [])), leaf, array)
        self._lists = set(names)
        for path, group in groups.items():
            for leaf in group.coordinates:
                name = f"{path}/{leaf}" if path else leaf
                if name in rest and not _has_values(group.variables[leaf], rest.pop(name)):
                    raise _clash(leaf)
            self._add_group(path, group, {}, {})
        check_array_names([*self.names, *rest])
        return rest

    def file_attrs(self, given: Any) -> dict[str, Any]:
        """With the given ones over them. A given None leaves one out."""
        given = check_attrs(given).typed()
        dropped = {name for name in given if given[name] is None and name in self._attrs}
        return {name: value for name, value in (self._attrs | given).items() if name not in dropped}

    def plan(
        self, format: Format, how: Any, chunks: Any, lone: bool, attrs: dict[str, Any]
    ) -> Manifest:
        how = replace(how, named=self._by_stored_name(how.named))
        if chunks is None or isinstance(chunks, Mapping):
            chunks = self._chunks_by_name(chunks or {})
            for name, array in self._dask.items():
                if chunks.get(name) is None and array.ndim and array.size:
                    default = partial(_default_chunks, array.dtype, format, how.common.lossless())
                    extents = dask_blocks.chunks_for(array, default)
                    chunks[name] = extents[: len(self.shape_of(name))]
        return super().plan(format, how, chunks, lone, attrs)

    def _write_parts(self, manifest: Manifest, builder: Builder, call: Call) -> None:
        computed, writes = [], []
        for spec, part in zip(manifest.arrays, self.parts.values(), strict=True):
            if spec.name in self._dask and isinstance(part, LazyArray):  # unless it was copied
                computed += [spec] if 0 not in spec.shape else []
            else:
                writes.append(Write(part if part.shape else as_one_row(part), spec))
        write_all(writes, builder, call)
        if computed:
            arrays = [self._dask[spec.name] for spec in computed]
            dask_blocks.write_blocks(arrays, computed, builder, call)

    def _computed_for_background(self, objects: list[Any]) -> list[Any]:
        """A background save needs a copy. Without room for one, it is not in the background."""
        dask = sys.modules.get("dask")
        if self._wait or dask is None or not host.fits(2 * sum(x.nbytes for x in objects)):
            return objects
        return list(dask.compute(*objects))

    def _chunks_by_name(self, chunks: Mapping[str, Any]) -> dict[str, Any]:
        """It may name dimensions, as in xarray."""
        known = {dim for dims in self._dims.values() for dim in dims}
        lengths = {dim: n for dim, n in chunks.items() if dim in known and np.ndim(n) == 0}
        by_dims = {
            name: tuple(map(lengths.get, dims))
            for name, dims in self._dims.items()
            if lengths.keys() & dims
        }
        return by_dims | self._by_stored_name({n: chunks[n] for n in chunks if n not in lengths})

    def _by_stored_name(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """An option may call a DataArray by its own name."""
        aliases = {n: stored for n, stored in self._aliases.items() if n not in self.names}
        return {aliases.get(name, name): value for name, value in options.items()}

    def _add_group(
        self, path: str, group: _Group, attrs: Mapping[Any, Any], added: dict[str, Any]
    ) -> None:
        prefix, (variables, coordinates, indexes) = f"{path}/" if path else "", group
        listed = _coordinate_lists(variables, coordinates)
        coarse = _coarse_times(variables, coordinates)
        for name, variable in variables.items():
            notes: dict[str, Any] = {"dtype": _dtype_name(variable)}
            if name in coordinates:
                notes["coordinate"] = True
            else:
                self._dims[prefix + name] = variable.dims
            if "/" in name:
                notes["name"] = name
            with naming(name.__repr__):
                self._add_variable(prefix + name, coarse.get(name, variable), listed[name], notes)
        attrs, notes = _attrs_and_notes(attrs, added, listed[""])
        self._attrs |= {f"{prefix}{n}" if path else n: value for n, value in attrs.items()}
        self.xarray["groups"][path] = {**notes, "indexes": indexes} if indexes else notes

    def _add_variable(
        self, name: str, variable: xarray.Variable, coordinates: list[str], notes: dict[str, Any]
    ) -> None:
        if name in self.parts or name in self.ragged:
            raise ValueError("another group has a variable with the same path: rename one")
        is_list = name in self._lists and variable.ndim == 1 and variable.dtype.kind in "OT"
        stored = to_store(variable, keep_text=is_list or not self._format.holds_mappings)
        if is_dask(stored.values):
            self._dask[name] = stored.values
            self.add_memory(name, dask_blocks.as_memory(stored.values))
        elif isinstance(stored.values, LazyArray):
            self.add_memory(name, stored.values)
        else:
            self.add(name, stored.values)
        added = dict(stored.added)
        if stored.text_length is not None:
            self.text[name], added["_Encoding"] = stored.text_length, "utf-8"
        if stored.is_cftime:
            notes["dtype"] = "cftime"
        # With decode_coords="all", xarray keeps these among the encoding.
        for key in variable.encoding.keys() & CF_RELATED_DATA - variable.attrs.keys():
            added[key] = str(variable.encoding[key])
        attrs, attr_notes = _attrs_and_notes(variable.attrs, added, coordinates)
        self.label(name, variable.dims, attrs, notes | attr_notes)


def labels_alone(x: Any) -> Labels:
    """Of a DataArray or a Variable whose values are stored as they are."""
    attrs, notes = _attrs_and_notes(x.attrs, {}, [])
    return Labels(x.dims or None, check_attrs(attrs), {"dtype": None, **notes})


def _default_chunks(dtype: np.dtype, format: Format, how: Compression, shape: Shape) -> Shape:
    return plan_array("a Dask block", shape, dtype, format.encoding(shape, how), how, None).chunks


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


def _coarse_times(
    variables: Mapping[str, xarray.Variable], coordinates: list[str]
) -> dict[str, xarray.Variable]:
    """The coordinates in nanoseconds, and their bounds, in a unit that other readers know."""
    bounds = ({**variables[n].encoding, **variables[n].attrs}.get("bounds") for n in coordinates)
    wanted = {*coordinates, *(name for name in bounds if isinstance(name, str))}
    fine = {
        name: variable
        for name, variable in variables.items()
        if name in wanted and variable.dtype == np.dtype("M8[ns]") and variable.chunks is None
    }
    times = coarsened([variable.to_numpy() for variable in fine.values()])
    return {
        name: variable.to_base_variable().copy(deep=False, data=values)
        for (name, variable), values in zip(fine.items(), times, strict=True)
    }
