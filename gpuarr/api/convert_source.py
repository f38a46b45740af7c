"""What `convert` copies from a file."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, Self

from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs, StoredArray
from gpuarr.formats.contents import Unreadable
from gpuarr.formats.foreign.zarr import ZarrStore
from gpuarr.formats.group_attrs import groups_of, joined_attrs
from gpuarr.formats.labels import Labels, coordinates, never_rounded
from gpuarr.kinds.foreign_sparse import beside_matrices
from gpuarr.kinds.opening import AnyArray, OpenFile, labels_of, summarise
from gpuarr.kinds.sparse import StoredSparse
from gpuarr.kinds.variable_length import as_characters, without_objects


@dataclass(frozen=True)
class ConvertSource:
    path: str
    arrays: dict[str, AnyArray]  # by their names in the output
    labels: dict[str, Labels]  # for each of them
    attrs: Attrs
    groups: list[str]  # the input's, with any empty ones. Their attributes are in `attrs`.
    lone: bool
    xarray: Mapping[str, Any]  # as in the manifest
    drop_attrs: bool  # so dims too may be left out, where the output cannot hold them
    exact: Set[str] = frozenset()  # the arrays that must not be rounded

    @classmethod
    def of(cls, file: OpenFile, kind: str, is_whole: bool, drop_attrs: bool) -> Self:
        """`file` has only the arrays to copy. Unless it `is_whole`, other groups are left out."""
        found = file.get_all()
        matrices = {name for name, array in found.items() if isinstance(array, StoredSparse)}
        old_names = beside_matrices({name: name for name in found}, matrices)
        labels = {name: labels_of(file, old) for name, old in old_names.items()}
        if drop_attrs:
            labels = {name: _without_attrs(each) for name, each in labels.items()}
        groups = {} if drop_attrs else beside_matrices(_groups_of(file, is_whole), matrices)
        attrs = Attrs() if drop_attrs else joined_attrs(file.path, file.attrs, groups)
        lost = [*attrs.omissions, *(o for each in labels.values() for o in each.attrs.omissions)]
        if lost:
            raise UnsupportedError(f"{summarise(lost)} Or pass --drop-attrs.")
        # NetCDF's readers should find another program's labelled text in the copy too.
        is_for_netcdf = kind == "h5" and file.uuid is None and any(e.dims for e in labels.values())
        arrays = {}
        for name, old in old_names.items():
            is_variable = is_for_netcdf and bool(labels[name].dims or not found[old].shape)
            arrays[name] = _storable(found[old], is_variable)
        names = [*groups, *file.xarray.get("attr_groups", ())]
        return cls(file.path, arrays, labels, attrs, names, file.lone, file.xarray, drop_attrs)


def exact_arrays(file: OpenFile, has_abs_error: bool) -> set[str]:
    """Its coordinates, and the arrays whose attributes forbid rounding.

    It takes the whole file, since the attributes that say so may not be copied.
    """
    arrays = [*file.arrays.items(), *file.added.items()]
    shapes = {name: array.shape for name, array in arrays if not isinstance(array, Unreadable)}
    labels = {name: labels_of(file, name) for name in shapes}
    never = never_rounded(labels, shapes, file.attrs, has_abs_error)
    return coordinates(labels, shapes, file.attrs) | never


def _groups_of(file: OpenFile, every_group: bool) -> dict[str, Attrs]:
    if file.format == "hdf5":  # another program may have written it, or added to it
        from gpuarr.api import hdf5_attrs  # imports h5py

        return hdf5_attrs.of_groups(file, every_group)
    if not isinstance(file, ZarrStore):
        return {}
    groups = file.groups if every_group else groups_of(file.arrays)
    return {name: file.group_attrs(name) for name in groups if name not in file.arrays}


def _without_attrs(labels: Labels) -> Labels:
    """Those that gpuarr added to an xarray variable stay, since they say what its numbers mean."""
    notes = {key: note for key, note in labels.xarray.items() if key not in ("types", "displaced")}
    users = labels.attrs.keys() - notes.get("added", {}).keys()
    attrs = labels.attrs.without(users)
    attrs.omissions = ()
    return Labels(labels.dims, attrs, notes)


def _storable(array: AnyArray, is_variable: bool) -> AnyArray:
    if not isinstance(array, StoredArray):
        return array
    if is_variable and array.dtype.kind in "OU" and (text := as_characters(array)):
        return text
    return without_objects(array) if array.dtype.hasobject else array
