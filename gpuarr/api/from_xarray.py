"""From an xarray object to the arrays and labels of a new file."""

import sys
from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray

from gpuarr.api import dask_blocks
from gpuarr.api.planning import Contents
from gpuarr.api.xarray_members import Member, Members
from gpuarr.api.xarray_values import coarsened, is_dask, to_store
from gpuarr.devices import host, intake
from gpuarr.devices.memory import LazyArray, as_one_row
from gpuarr.engines.spec import Compression, plan_array
from gpuarr.errors import naming
from gpuarr.formats.labels import beside
from gpuarr.formats.manifest import Manifest, check_array_names, check_attrs
from gpuarr.formats.registry import Format
from gpuarr.formats.writing import Builder
from gpuarr.layout.grid import Shape
from gpuarr.pipeline.call import Call
from gpuarr.pipeline.parts import Write
from gpuarr.pipeline.write import write_all


class XarrayContents(Contents):
    def __init__(self, format: Format, wait: bool = True) -> None:
        super().__init__()
        self._format, self._wait = format, wait
        self._members = Members()
        self._dask: dict[str, Any] = {}
        self._aliases: dict[Any, str] = {}

    @property
    def is_lone(self) -> bool:
        return self.names == [self.xarray.get("main")]

    def add_whole(self, x: Any, path: object) -> None:
        is_bare = not intake.is_mapping(x) and not getattr(x, "coords", None)
        if not (is_bare or self._format.holds_mappings):
            raise ValueError(
                f"{path}: a .b2nd file holds one array, so no Dataset and no coordinates. Save it "
                "as .h5, or give x.variable for a DataArray without its coordinates."
            )
        self._members.add_whole(*self._computed_for_background([x]))
        self.xarray = self._members.notes
        if main := self.xarray.get("main"):
            self._aliases[getattr(x, "name", None)] = main
        check_array_names(self._members)
        self.add_members(self._members, lists=[main])
        if self.ragged and not self._format.holds_mappings:
            raise ValueError(f"{path}: a .b2nd file cannot hold ragged rows. Save them as .h5.")

    def add_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add a mapping's DataArrays, with their coordinates beside them. Returns the rest."""
        names = [name for name in values if intake.is_xarray(values[name])]
        arrays = self._computed_for_background([values[name] for name in names])
        rest = self._members.add_among({**values, **dict(zip(names, arrays, strict=True))})
        self.xarray = self._members.notes
        check_array_names([*self._members, *rest])
        self.add_members(self._members, lists=values)
        return rest

    def add_members(
        self, members: Mapping[str, Member], lists: Container[Any] = (), *, as_given: bool = False
    ) -> None:
        """`load` gives the flat objects of `lists` as it does without xarray."""
        coarse = {} if as_given else _coarse_times(members)
        keep_text = as_given or not self._format.holds_mappings
        for name, member in members.items():
            variable = coarse.get(name, member.variable)
            is_list = name in lists and variable.ndim == 1 and variable.dtype.kind in "OT"
            with naming(name.__repr__):
                stored = to_store(variable, keep_text=keep_text or is_list)
                if is_dask(stored.values):
                    self._dask[name] = stored.values
                    self.add_memory(name, dask_blocks.as_memory(stored.values))
                elif isinstance(stored.values, LazyArray):
                    self.add_memory(name, stored.values)
                else:
                    self.add(name, stored.values)
                if stored.text_length is not None:
                    self.text[name] = stored.text_length
                self.label(name, *member.labels(stored))

    def file_attrs(self, given: Any) -> dict[str, Any]:
        """With the given ones over them. A given None leaves one out."""
        given = check_attrs(given).typed()
        dropped = {name for name in given if given[name] is None and name in self._members.attrs}
        return {
            name: value
            for name, value in (self._members.attrs | given).items()
            if name not in dropped
        }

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
        data = {n: m.variable.dims for n, m in self._members.items() if not m.is_coordinate}
        known = {dim for dims in data.values() for dim in dims}
        lengths = {dim: n for dim, n in chunks.items() if dim in known and np.ndim(n) == 0}
        by_dims = {
            name: tuple(map(lengths.get, dims))
            for name, dims in data.items()
            if lengths.keys() & dims
        }
        return by_dims | self._by_stored_name({n: chunks[n] for n in chunks if n not in lengths})

    def _by_stored_name(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """An option may call a DataArray by its own name."""
        aliases = {n: stored for n, stored in self._aliases.items() if n not in self.names}
        return {aliases.get(name, name): value for name, value in options.items()}


def _default_chunks(dtype: np.dtype, format: Format, how: Compression, shape: Shape) -> Shape:
    encoding = format.encoding(shape, how)
    return plan_array("a Dask array", shape, dtype, encoding, how, None, box_step=1).chunks


def _coarse_times(members: Mapping[str, Member]) -> dict[str, xarray.Variable]:
    """The coordinates in nanoseconds, and their bounds, in a unit that other readers know."""
    wanted = set()
    for name, (variable, *_) in members.items():
        if members[name].is_coordinate:
            wanted |= {name, beside(name, str((variable.encoding | variable.attrs).get("bounds")))}
    fine = {
        name: variable
        for name, (variable, *_) in members.items()
        if name in wanted and variable.dtype == np.dtype("M8[ns]") and variable.chunks is None
    }
    times = coarsened([variable.to_numpy() for variable in fine.values()])
    return {
        name: variable.to_base_variable().copy(deep=False, data=values)
        for (name, variable), values in zip(fine.items(), times, strict=True)
    }
