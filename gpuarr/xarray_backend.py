"""`xarray.open_dataset(path, engine="gpuarr")`. xarray finds this module by its entry point."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.conventions import CF_RELATED_DATA
from xarray.core import indexing
from xarray.indexes import PandasIndex, PandasMultiIndex

from gpuarr.api.arrays import Array, RaggedArray
from gpuarr.api.file import File
from gpuarr.api.opening import open as open_file
from gpuarr.api.typed_attrs import from_note, join_attrs
from gpuarr.api.xarray_members import NAME_ATTRIBUTE, TIME_ENCODING, UNNAMED
from gpuarr.formats.arrays import Attrs
from gpuarr.formats.labels import Labels
from gpuarr.formats.manifest import TREE_NAME
from gpuarr.kinds.opening import labels_of, warn_of

_SWITCHES = ("concat_characters", "decode_coords", "decode_times", "mask_and_scale")
_DECODING = (*_SWITCHES, "decode_timedelta", "use_cftime")
_COARSE_UNITS = ("Y", "M", "W", "D", "h", "m")  # which xarray holds as seconds


class GpuarrBackend(BackendEntrypoint):
    description = "Open gpuarr's files, and the others that gpuarr reads"
    supports_groups = True
    open_dataset_parameters = ("drop_variables", "group", "storage_options", *_DECODING)

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **decoding: Any,
    ) -> xarray.Dataset:
        """`decoding` is for `xarray.decode_cf`. By default it leaves what xarray saved alone."""
        reader = _Reader(filename_or_obj, storage_options, drop_variables, decoding)
        return reader.dataset(reader.find_group(group))

    def open_groups_as_dict(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **decoding: Any,
    ) -> dict[str, xarray.Dataset]:
        reader = _Reader(filename_or_obj, storage_options, drop_variables, decoding)
        top = reader.find_group(group)
        within = (each for each in reader.groups if not top or f"{each}/".startswith(f"{top}/"))
        return {"/" + each.removeprefix(top).lstrip("/"): reader.dataset(each) for each in within}

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xarray.DataTree:
        groups = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xarray.DataTree.from_dict(groups)
        tree.set_close(groups["/"].close)
        return tree


class _Reader:
    def __init__(
        self, path: Any, storage_options: Any, dropped: Any, decoding: dict[str, Any]
    ) -> None:
        if unknown := decoding.keys() - _DECODING:
            raise TypeError(
                f'engine="gpuarr" has no option {min(unknown)!r}: its own are group and '
                "storage_options"
            )
        file = open_file(path, unpack=False, storage_options=storage_options)
        self._handle, self._file, self._stored = _Handle(file), file, file._open()
        self._decoding = decoding
        self._dropped = {dropped} if isinstance(dropped, str) else set(dropped or ())
        self._notes = self._stored.xarray.get("groups", {})
        # Each group's arrays: the names that xarray knows them by, and those in the file.
        listed = ("", *self._notes, *self._stored.xarray.get("attr_groups", ()))
        self.groups: dict[str, dict[str, str]] = {group: {} for group in listed}
        for name in (name for name in file if name != TREE_NAME):
            leaf = name.rpartition("/")[2]
            if self._notes:  # a variable's own name may hold slashes
                leaf = labels_of(self._stored, name).xarray.get("name", leaf)
            leaf = leaf if name.endswith(leaf) else name.rpartition("/")[2]
            group = name.removesuffix(leaf).rstrip("/")
            self.groups.setdefault(group, {})[leaf] = name
            while group:
                group = group.rpartition("/")[0]
                self.groups.setdefault(group, {})

    def find_group(self, group: str | None) -> str:
        group = (group or "").strip("/")
        if group not in self.groups:
            known = [f"/{each}" for each in self.groups]
            raise KeyError(f"{self._file.path} has no group {group!r}. It has {known!s:.400}.")
        return group

    def dataset(self, group: str) -> xarray.Dataset:
        notes = self._notes.get(group, {})
        attrs, _ = _users_attrs(self._group_attrs(group), notes)
        names = self._names_to_show(group, attrs)
        labels = {leaf: labels_of(self._stored, name) for leaf, name in names.items()}
        arrays = {leaf: self._file[name] for leaf, name in names.items()}
        dims = _name_all_axes(arrays, labels)
        own: dict[str, xarray.Variable] = {}
        others: dict[str, xarray.Variable] = {}
        for leaf, array in arrays.items():
            warn_of(labels[leaf].attrs.omissions)
            variables = own if "dtype" in labels[leaf].xarray else others
            variables[leaf] = self._variable(array, dims[leaf], labels[leaf])
        coordinates = {
            leaf: own.pop(leaf) for leaf in list(own) if "coordinate" in labels[leaf].xarray
        }
        if any(self._decoding.values()):
            asked = dict.fromkeys(_SWITCHES, False) | self._decoding
            decoded = xarray.decode_cf(_unindexed(own, coordinates, {}), **asked)
            own = {leaf: decoded.variables[leaf] for leaf in decoded.data_vars}
            coordinates = dict(decoded.coords.variables)
        if others or not self._notes:
            decoded = xarray.decode_cf(_unindexed(others, {}, attrs), **self._decoding)
            attrs = decoded.attrs
            for leaf, variable in decoded.variables.items():
                (coordinates if leaf in decoded.coords else own)[leaf] = variable
        if self._stored.lone and not self._notes:  # `save` gives such a file the array's attrs
            for variable in own.values():
                variable.attrs = attrs | variable.attrs
        dataset = _with_indexes(_unindexed(own, coordinates, attrs), notes.get("indexes", ()))
        dataset.set_close(self._handle.close)
        return dataset

    def _names_to_show(self, group: str, attrs: dict[str, Any]) -> dict[str, str]:
        """A DataArray's values take its name, or else that goes among the attributes."""
        names, main = dict(self.groups[group]), self._stored.main
        if main is not None and main in names.values():
            name = from_note(self._stored.xarray.get("name", {})).get("name")
            del names[main]
            if isinstance(name, str) and name not in {*names, *(self._file[main].dims or ())}:
                names[name] = main
            else:
                names[UNNAMED] = main
                attrs |= {} if name is None else {NAME_ATTRIBUTE: name}
        return {leaf: name for leaf, name in names.items() if leaf not in self._dropped}

    def _group_attrs(self, group: str) -> Attrs:
        """gpuarr's own file has those of a group among its own, with names such as "run/title"."""
        if self._stored.uuid is None:
            attrs = self._stored.group_attrs(group) if group else self._stored.attrs
            warn_of(attrs.omissions)
            return attrs
        warn_of(self._stored.attrs.omissions)
        typed = {}
        for name, value in self._stored.attrs.typed().items():
            owner = name.rpartition("/")[0]
            while owner not in self.groups:
                owner = owner.rpartition("/")[0]
            if owner == group:
                typed[name.removeprefix(f"{group}/") if group else name] = value
        return Attrs(typed)

    def _variable(self, array: Array, dims: tuple[str, ...], labels: Labels) -> xarray.Variable:
        attrs, added = _users_attrs(labels.attrs, labels.xarray)
        encoding = {name: added[name] for name in CF_RELATED_DATA if name in added}
        if array.chunks is not None and not isinstance(array, RaggedArray):
            encoding["preferred_chunks"] = dict(zip(dims, array.chunks, strict=True))
        kind = labels.xarray.get("dtype")
        values = indexing.LazilyIndexedArray(_Values(self._handle, array, kind))
        variable = xarray.Variable(dims, values, encoding=encoding)
        if kind == "cftime":
            variable.attrs = {n: labels.attrs[n] for n in TIME_ENCODING if n in labels.attrs}
            if self._decoding.get("decode_times") is not False:
                variable = xarray.coders.CFDatetimeCoder(use_cftime=True).decode(variable)
        variable.attrs = attrs | variable.attrs
        for name, value in labels.xarray.get("encoding", {}).items():
            if name not in variable.attrs:
                variable.encoding.pop("dtype", None)  # integers may not do for these units
                variable.encoding[name] = value
        return variable


def _users_attrs(stored: Attrs, notes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that were saved or set since, and apart from them those for NetCDF's readers."""
    added = {
        n: value for n, value in notes.get("added", {}).items() if stored.get(n, value) == value
    }
    attrs = join_attrs(stored.without(added).typed(), notes.get("types", {}))
    displaced = from_note(notes.get("displaced", {}))
    return attrs | {name: displaced[name] for name in added if name in displaced}, added


def _name_all_axes(
    arrays: Mapping[str, Array], labels: Mapping[str, Labels]
) -> dict[str, tuple[str, ...]]:
    """An axis with no name gets one such as dim_0, with its length added if that is taken."""
    given = {leaf: labels[leaf].dims or (None,) * arrays[leaf].ndim for leaf in arrays}
    named = {axis for leaf in given for axis in zip(given[leaf], arrays[leaf].shape, strict=True)}
    for leaf, array in arrays.items():
        if given[leaf] == (None,) and (leaf, len(array)) in named:  # a dimension's coordinate
            given[leaf] = (leaf,)
    lengths = defaultdict(set)
    for leaf, dims in given.items():
        for axis, (dim, length) in enumerate(zip(dims, arrays[leaf].shape, strict=True)):
            lengths[dim or f"dim_{axis}"].add(length)

    def name(axis: int, dim: str | None, length: int) -> str:
        is_taken = len(lengths[f"dim_{axis}"]) > 1
        return dim or (f"dim_{axis}_{length}" if is_taken else f"dim_{axis}")

    return {
        leaf: tuple(map(name, range(len(dims)), dims, arrays[leaf].shape))
        for leaf, dims in given.items()
    }


def _unindexed(variables: dict[str, Any], coordinates: dict[str, Any], attrs: Any) -> Any:
    """xarray makes the usual indexes afterwards, if the caller wants them."""
    along_own_dim = {name: each for name, each in variables.items() if name in each.dims}
    data = {name: each for name, each in variables.items() if name not in along_own_dim}
    return xarray.Dataset(data, xarray.Coordinates(coordinates | along_own_dim, {}), attrs)


def _with_indexes(dataset: xarray.Dataset, notes: Iterable[Any]) -> xarray.Dataset:
    for note in notes:
        names = note.get("levels") or [note["coordinate"]]
        if all(name in dataset.coords for name in names):  # else one was dropped
            (dim,) = dataset[names[0]].dims
            if "levels" in note:
                dataset = dataset.set_xindex(names, PandasMultiIndex)
                dataset.variables[dim].attrs = from_note(note)
            else:
                dataset = dataset.set_xindex(names, PandasIndex)
    return dataset


class _Handle:
    """A file that opens again when it is read after `close`, or in another process."""

    def __init__(self, file: File) -> None:
        self._file: File | None = file
        self._state = file.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {"_file": None, "_state": self._state}  # so Dask's scheduler opens nothing

    def close(self) -> None:
        self._file = None

    def get(self) -> File:
        file = self._file
        if file is None:
            file = File.__new__(File)
            file.__setstate__(self._state)  # which checks that it is still the same one
            self._file = file
        return file


class _Values(BackendArray):
    def __init__(self, handle: _Handle, array: Array, kind: str | None) -> None:
        """`kind` is the note on the dtype that xarray had."""
        self._handle, self._name, self.shape = handle, array.name, array.shape
        dtype: Any = np.dtype(object) if isinstance(array, RaggedArray) else array.dtype
        if kind in ("O", "T") or (kind is not None and kind[1:2] == dtype.kind == "M"):
            dtype = np.dtype(kind)
        elif dtype.kind in "mM" and np.datetime_data(dtype)[0] in _COARSE_UNITS:
            dtype = np.dtype(f"{dtype.kind}8[s]")
        self.dtype = dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        # Beside a list of positions, NumPy would move the axis of a single one.
        single = tuple(axis for axis, at in enumerate(key) if isinstance(at, int | np.integer))
        key = tuple(slice(at, at + 1) if axis in single else at for axis, at in enumerate(key))
        array = self._handle.get()[self._name]
        if isinstance(array, RaggedArray):
            rows = array[key]
            values = np.fromiter(rows, object, len(rows))
        else:
            values = Array.read(array, key or ...)  # which is dense for a sparse matrix too
        shown = values.astype(self.dtype, copy=False)
        may_wrap = shown is not values and self.dtype.kind in "mM"
        if may_wrap and not np.array_equal(shown.astype(values.dtype), values, equal_nan=True):
            raise OverflowError(
                f"{self._name!r} has times that {self.dtype} cannot hold: leave it out with "
                "drop_variables, and read it with gpuarr.load"
            )
        return shown.squeeze(single)
