"""From an xarray object to the arrays and labels of a new file.

What dims and attributes cannot say goes into notes in the manifest, which `xarray_backend` reads.
docs/format.md lists them.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray
from xarray.conventions import CF_RELATED_DATA
from xarray.indexes import PandasIndex, PandasMultiIndex

from gpuarr.api import dask_blocks
from gpuarr.api.planning import Contents
from gpuarr.api.typed_attrs import split_attrs, to_note
from gpuarr.api.xarray_values import coarsened, is_dask, to_store
from gpuarr.devices import host
from gpuarr.devices.memory import LazyArray, as_one_row
from gpuarr.engines.spec import Compression, plan_array
from gpuarr.errors import naming
from gpuarr.formats.manifest import LONE_NAME, Manifest, check_array_names, check_attrs
from gpuarr.formats.registry import Format
from gpuarr.formats.writing import Builder
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.write import write_all

# xarray's own names, by which `open_dataarray` knows a DataArray in a file.
UNNAMED, NAME_ATTRIBUTE = "__xarray_dataarray_variable__", "__xarray_dataarray_name__"


class XarrayContents(Contents):
    def __init__(self, x: Any, format: Format, path: object, wait: bool) -> None:
        super().__init__()
        self._attrs: dict[str, Any] = {}
        self._dask: dict[str, Any] = {}
        self._dims: dict[str, tuple[Any, ...]] = {}  # of the arrays that are not coordinates
        self._aliases: dict[Any, str] = {}
        self._format, self._main = format, None
        self.xarray = notes = dict[str, Any](groups={})
        if isinstance(x, xarray.Variable):
            x = xarray.DataArray(x)
        self.is_lone = isinstance(x, xarray.DataArray) and not x.coords
        if not (self.is_lone or format.holds_mappings):
            raise ValueError(
                f"{path}: a .b2nd file holds one array, so no Dataset and no coordinates. Save it "
                "as .h5, or give x.variable for a DataArray without its coordinates."
            )
        if not wait and _can_compute(x):
            x = x.compute()  # which is the copy that a background save needs
        if isinstance(x, xarray.DataArray):
            self._main = UNNAMED if LONE_NAME in {*x.coords, *x.dims} else LONE_NAME
            notes |= {"main": self._main, "name": to_note({"name": x.name})}
            self._aliases[x.name] = self._main
            for_others = {NAME_ATTRIBUTE: x.name} if isinstance(x.name, str) else {}
            self._add_group("", x.to_dataset(name=self._main), for_others)
        elif isinstance(x, xarray.DataTree):
            for group, node in x.subtree_with_keys:
                self._add_group("" if node is x else group, node.to_dataset(inherit=node is x), {})
        else:
            self._add_group("", x, {})
        if len(set(self.names)) < len(self.names):
            raise ValueError("a variable with a slash in its name clashes with a group: rename it")
        check_array_names(self.names)
        if self.ragged and not format.holds_mappings:
            raise ValueError(f"{path}: a .b2nd file cannot hold ragged rows. Save them as .h5.")

    def file_attrs(self, given: Any) -> dict[str, Any]:
        """With the given ones over them. A given None leaves one out."""
        given = check_attrs(given).typed()
        dropped = {name for name in given if given[name] is None and name in self._attrs}
        return {name: value for name, value in (self._attrs | given).items() if name not in dropped}

    def name_axes(self, dims: Any) -> None:
        if dims is not None:
            raise ValueError("an xarray object has its own dims: drop dims=, or use its rename()")

    def plan(
        self, format: Format, how: Any, chunks: Any, lone: bool, attrs: dict[str, Any]
    ) -> Manifest:
        how = replace(how, named=self._by_stored_name(how.named))
        chunks = self._chunks_by_name(chunks)
        for name, array in self._dask.items():
            if chunks.get(name) is None and array.ndim and array.size:
                default = partial(_default_chunks, name, array.dtype, format, how.common.lossless())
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

    def _chunks_by_name(self, chunks: Any) -> dict[str, Any]:
        """A mapping may name dimensions, as in xarray. Anything else is for each data variable."""
        if not isinstance(chunks, Mapping):
            return {} if chunks is None else dict.fromkeys(self._dims, chunks)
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

    def _add_group(self, group: str, dataset: xarray.Dataset, added: dict[str, Any]) -> None:
        prefix = f"{group}/" if group else ""
        for name in (*dataset.variables, *dataset.dims):
            if not isinstance(name, str):
                raise TypeError(f"{name!r} is not a string, so it cannot be a name: use rename()")
        variables, indexes = _without_indexes(dataset)
        coordinates = [str(name) for name in dataset.coords if name in variables]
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
        attrs, notes = _attrs_and_notes(dataset.attrs, added, listed[""])
        self._attrs |= {f"{prefix}{n}" if group else n: value for n, value in attrs.items()}
        self.xarray["groups"][group] = {**notes, "indexes": indexes} if indexes else notes

    def _add_variable(
        self, name: str, variable: xarray.Variable, coordinates: list[str], notes: dict[str, Any]
    ) -> None:
        # `load` gives a DataArray's flat objects as a list, as it does without xarray.
        is_list = name == self._main and variable.ndim == 1 and variable.dtype.kind in "OT"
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


def _can_compute(x: Any) -> bool:
    """Whether it has Dask arrays, and there is room for them beside a copy."""
    nodes = x.subtree if isinstance(x, xarray.DataTree) else [x]
    datasets = (n.to_dataset(name=UNNAMED) if isinstance(n, xarray.DataArray) else n for n in nodes)
    has_dask = any(v.chunks is not None for each in datasets for v in each.variables.values())
    return has_dask and host.fits(2 * x.nbytes)


def _default_chunks(
    name: str, dtype: np.dtype, format: Format, how: Compression, shape: Shape
) -> Shape:
    return plan_array(name, shape, dtype, format.encoding(shape, how), how, None).chunks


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
    if coordinates and "coordinates" not in attrs:
        added = {**added, "coordinates": " ".join(coordinates)}
    displaced = {name: attrs[name] for name in added if name in attrs}
    values, types = split_attrs({name: attrs[name] for name in attrs if name not in added})
    notes = {"types": types, "added": added, "displaced": displaced and to_note(displaced)}
    return {**values, **added}, {key: note for key, note in notes.items() if note}


def _without_indexes(dataset: xarray.Dataset) -> tuple[dict[str, xarray.Variable], list[Any]]:
    """The variables to store, and notes on the indexes that xarray would not make by itself."""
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
    return variables, notes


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
