"""NetCDF-4's conventions: its dimensions are datasets, and a variable may stop short of one."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5o

from gpuarr.formats import limits
from gpuarr.formats.arrays import ArrayView, Attrs, StoredArray
from gpuarr.formats.foreign.hdf5 import item_lengths, unpacking
from gpuarr.formats.foreign.hdf5.links import Hdf5File
from gpuarr.formats.foreign.unstored import larger_unit
from gpuarr.formats.hdf5.attributes import COMPLAINTS, NameOf
from gpuarr.layout.dtypes import bits_dtype
from gpuarr.layout.grid import Shape
from gpuarr.layout.selection import Selection
from gpuarr.storage.read_ahead import FileRange

_BARE = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"
_BOOKKEEPING = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "_nc3_strict", "_NCProperties")
_DEFAULT_FILLS = {
    "i1": -127,
    "i2": -32767,
    "i4": -2147483647,
    "i8": -9223372036854775806,
    "u1": 255,
    "u2": 65535,
    "u4": 4294967295,
    "u8": 18446744073709551614,
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}


def variable_name(name: str) -> str:
    """A variable that shares its name with a dimension is stored under another."""
    group, slash, leaf = name.rpartition("/")
    return group + slash + (leaf.removeprefix(_RENAMED) or leaf)


def tidy(attrs: Attrs) -> Attrs:
    """NetCDF stores a single number as a list of one."""
    shown = Attrs(
        (name, value[0] if isinstance(value, list) and len(value) == 1 else value)
        for name, value in attrs.items()
        if name not in _BOOKKEEPING and not name.startswith("_Netcdf4")
    )
    shown.omissions, shown.dtypes = attrs.omissions, attrs.dtypes
    return shown


def dimension_names(dataset: h5py.Dataset, name_of: NameOf) -> tuple[str, ...] | None:
    """Those of the scales on its axes. None unless every axis has one."""
    attrs = dataset.attrs
    try:
        if not dataset.shape:
            paths = []
        elif "DIMENSION_LIST" in attrs:
            paths = [name_of(scales[0]) for scales in attrs["DIMENSION_LIST"]]
        elif not dataset.is_scale:
            return None
        elif dataset.ndim == 1:
            paths = [dataset.name]
        else:  # a scale cannot have others attached, so it lists their numbers
            paths = [_scale_numbered(n, dataset.parent) for n in attrs["_Netcdf4Coordinates"]]
    except COMPLAINTS as error:  # an axis has no scale, or a tool left a stale reference
        if isinstance(error, OSError) and error.errno:  # from the system, not from HDF5
            raise
        return None
    names = tuple(path.rpartition("/")[2] for path in paths if path)
    return names if len(names) == len(paths) else None


def _scale_numbered(number: int, group: h5py.Group) -> str | None:
    """A variable's dimensions are in its own group, or in one above it."""
    for name in group:
        is_here = isinstance(group.get(name, getlink=True), h5py.HardLink)
        if is_here and group[name].attrs.get("_Netcdf4Dimid") == number:
            return str(name)
    return None if group.name == "/" else _scale_numbered(number, group.parent)


class Dimensions:
    """Of one file. Datasets are known by their addresses."""

    def __init__(self, source: Hdf5File, scale_links: Iterable[bytes]) -> None:
        """Call it within the source's guard."""
        scales = [source.hdf5[link] for link in scale_links]
        self.bare = {_address(scale) for scale in scales if _is_bare(scale)}
        self.is_netcdf = (
            bool(self.bare)
            or any(h5a.exists(source.hdf5.id, mark) for mark in (b"_NCProperties", b"_nc3_strict"))
            or any("_Netcdf4Dimid" in scale.attrs for scale in scales)
        )
        # Before version 4.4.1, the library left no mark of its own in many files.
        self.may_be_packed = (
            self.is_netcdf
            or h5a.exists(source.hdf5.id, b"Conventions")
            or (bool(scales) and _keeps_order(source.hdf5))
        )
        self._lengths: dict[int, dict[int, int]] = {}  # by axis
        if not self.is_netcdf:
            return
        # A coordinate variable cannot have dimensions attached, so it lists their numbers.
        by_number: dict[int, list[tuple[Any, int]]] = {}
        for scale in scales:
            for axis, number in enumerate(scale.attrs.get("_Netcdf4Coordinates", ())):
                by_number.setdefault(int(number), []).append((scale, axis))
        for scale in scales:
            if scale.maxshape[:1] == (None,):
                users = list(_attached(source.hdf5, scale))
                users += by_number.get(int(scale.attrs.get("_Netcdf4Dimid", -1)), ())
                users += [] if _is_bare(scale) else [(scale, 0)]
                length = max((user.shape[axis] for user, axis in users), default=0)
                for user, axis in users:
                    self._lengths.setdefault(_address(user), {})[axis] = length

    def shape_of(self, dataset: h5d.DatasetID, stored: Shape) -> Shape:
        lengths = self._lengths.get(h5o.get_info(dataset).addr, {}) if self._lengths else {}
        return tuple(lengths.get(axis, extent) for axis, extent in enumerate(stored))


def _attached(hdf5: h5py.File, scale: h5py.Dataset) -> Iterator[tuple[Any, int]]:
    """Each dataset and its axis. Tools that copy or delete datasets leave stale references."""
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        with contextlib.suppress(*COMPLAINTS):
            user = hdf5[reference]
            if any(hdf5[back] == scale for back in user.attrs["DIMENSION_LIST"][axis]):
                yield user, int(axis)


def _address(dataset: h5py.Dataset) -> int:
    return int(h5o.get_info(dataset.id).addr)


def _keeps_order(hdf5: h5py.File) -> bool:
    """NetCDF always has HDF5 keep the order of a group's links, which other writers seldom do."""
    return bool(hdf5["/"].id.get_create_plist().get_link_creation_order())


def _is_bare(scale: h5py.Dataset) -> bool:
    name = scale.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_BARE)


def fill_value(handle: h5d.DatasetID, dtype: np.dtype) -> Any:
    """As an item of what `StoredArray.read` fills."""
    dataset, fill = h5py.Dataset(handle), np.zeros(1, dtype)
    if dtype.hasobject:
        element = h5py.check_vlen_dtype(dataset.dtype)
        text = dataset.attrs.get("_FillValue", [""]) if element in (str, bytes) else None
        fill[0] = np.empty(0, element) if text is None else str(np.ravel(text)[0])
        return fill
    if handle.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        fill[0] = dataset.fillvalue
    elif dtype.str[1:] in _DEFAULT_FILLS:
        fill[:] = dataset.attrs.get("_FillValue", _DEFAULT_FILLS[dtype.str[1:]])
    return fill.view(bits_dtype(dtype))


class Variable(ArrayView):
    """As the netCDF4 package gives it, with its masking and scaling off."""

    def __init__(
        self, stored: StoredArray, source: Hdf5File, handle: h5d.DatasetID, is_netcdf: bool
    ) -> None:
        """One that is not sure to be NetCDF's keeps its attributes as h5py shows them."""
        super().__init__(stored)
        self._source, self._handle, self._is_netcdf = source, handle, is_netcdf

    def attrs(self) -> Attrs:
        return tidy(self.base.attrs()) if self._is_netcdf else self.base.attrs()

    def dims(self) -> tuple[str, ...] | None:
        what = f"the dimensions of {self.name!r}"
        with self._source.guard(what):
            item_lengths.check_attributes(self._source.file, what, self._handle)
            names = dimension_names(h5py.Dataset(self._handle), self._source.name_of)
        return names if names is not None and len(names) == len(self.shape) else None

    def unpacked(self) -> StoredArray:
        if self.dtype.kind not in "iuf":
            return self
        what = f"the attributes of {self.name!r}"
        with self._source.guard(what):
            item_lengths.check_attributes(self._source.file, what, self._handle)
            stored = h5py.HLObject(self._handle).attrs
            names = [n for n in unpacking.ATTRIBUTES if h5a.exists(self._handle, n.encode())]
            attrs = {name: np.ravel(stored[name]) for name in names}
        unpacked = unpacking.Unpacked(self, attrs)
        limits.check_array(self.path, self.name, self.shape, unpacked.dtype.itemsize)
        return unpacked if unpacked.changes_values else self


class FilledOut(ArrayView):
    """A variable with fewer records than others on its unlimited dimensions."""

    def __init__(self, stored: StoredArray, shape: Shape, fill: np.ndarray) -> None:
        limits.check_array(stored.path, stored.name, shape, stored.dtype.itemsize)
        super().__init__(stored, shape, unit=larger_unit(shape, stored.grid))
        self._fill = fill

    def prepare(self, selection: Selection) -> None:
        if all(map(len, written := self._written(selection))):
            self.base.prepare(written)

    def read(self, selection: Selection, out: np.ndarray, zeroed: bool = False) -> None:
        counts = tuple(map(len, written := self._written(selection)))
        if counts != out.shape:
            out[...] = self._fill
        if all(counts):
            self.base.read(written, out[tuple(map(slice, counts))])

    def file_ranges(self, selection: Selection) -> Iterable[FileRange]:
        written = self._written(selection)
        return self.base.file_ranges(written) if all(map(len, written)) else ()

    def _written(self, selection: Selection) -> Selection:
        axes = zip(selection, self.base.shape, strict=True)
        return tuple(on[: bisect.bisect_left(on, extent)] for on, extent in axes)
