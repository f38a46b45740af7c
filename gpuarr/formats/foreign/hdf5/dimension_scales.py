"""The names of a dataset's axes, from the attributes of HDF5's dimension scales."""

import contextlib
from typing import Any

from h5py import h5l

from gpuarr.formats.arrays import ArrayView, Attrs, StoredArray
from gpuarr.formats.foreign.hdf5.links import Hdf5File, as_link, as_name
from gpuarr.formats.labels import Labels
from gpuarr.storage.source import ByteSource

_LISTS = ("DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST")


def labels_of_dataset(file: ByteSource, array: StoredArray, rank: int) -> Labels:
    stored = array
    while isinstance(stored, ArrayView):  # which may hide some attributes
        stored = stored.base
    attrs = stored.attrs()

    def name_by_number(number: Any) -> str | None:
        return _find_dimension(file, array.name, number)

    shown = attrs if stored is array else array.attrs()
    return labels_from(array.name, rank, attrs, shown, name_by_number)


def labels_from(name: str, rank: int, stored: Attrs, shown: Attrs, name_by_number: Any) -> Labels:
    """Of the attributes to be `shown`, those that say no more than the dims are left out."""
    dims: list[str | None] = [None] * rank
    used, leaf = set(_LISTS), name.rpartition("/")[2]
    if stored.get("CLASS") == "DIMENSION_SCALE" and rank:
        numbers = _each_axis(stored, "_Netcdf4Coordinates", rank)
        dims[1:] = [None if number is None else name_by_number(number) for number in numbers[1:]]
        dims[0] = leaf
        used.add("CLASS")
        if stored.get("NAME") in (leaf, "", None):
            used.add("NAME")
    attached, texts = (_each_axis(stored, key, rank) for key in _LISTS[:2])
    for axis, (scales, text) in enumerate(zip(attached, texts, strict=True)):
        paths = scales if isinstance(scales, list) else []
        leaves = [path.rpartition("/")[2] for path in paths if isinstance(path, str)]
        if leaves:
            dims[axis] = leaves[-1]  # as NetCDF has it
        if len(leaves) > 1:
            used.discard("DIMENSION_LIST")
        if text and dims[axis] is None and isinstance(text, str) and "/" not in text:
            dims[axis] = text
        elif text and text != dims[axis]:
            used.discard("DIMENSION_LABELS")
    attrs = shown.without(used)
    attrs.dtypes = stored.dtypes
    return Labels(tuple(dims) if any(dims) else None, attrs)


def _each_axis(attrs: Attrs, key: str, rank: int) -> list[Any]:
    """An array type adds axes that the dataset itself lacks."""
    found = attrs.get(key)
    return ((found if isinstance(found, list) else []) + [None] * rank)[:rank]


def _find_dimension(file: ByteSource, name: str, number: Any) -> str | None:
    """A NetCDF coordinate of several axes gives only the numbers of its dimensions."""
    path = tuple(name.encode(errors="surrogateescape").split(b"/"))
    with contextlib.closing(Hdf5File(file, True)) as source, source.guard(repr(name)):
        for depth in reversed(range(len(path))):
            found = source.follow((), as_link(path[:depth]), [])
            if found is None:
                continue
            holder, group = found
            for leaf, kind in holder.links(group):
                if kind == h5l.TYPE_HARD:
                    holder.check_mappings((*group, leaf))
                    attrs = holder.attrs_of(as_link((*group, leaf)))
                    if "CLASS" in attrs and attrs.get("_Netcdf4Dimid") == number:
                        return as_name((leaf,))
    return None
