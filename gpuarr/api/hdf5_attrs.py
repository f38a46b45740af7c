"""The attributes of an HDF5 file's groups, for a copy of it."""

import contextlib
from collections.abc import Callable
from functools import partial

import h5py

from gpuarr.formats.arrays import Attrs
from gpuarr.formats.foreign.hdf5 import netcdf
from gpuarr.formats.foreign.hdf5.links import Hdf5File
from gpuarr.formats.foreign.hdf5.listing import Listing
from gpuarr.formats.group_attrs import groups_of, joined_attrs
from gpuarr.formats.hdf5 import footer_table
from gpuarr.formats.hdf5.attributes import name_in, read_attrs
from gpuarr.kinds.opening import OpenFile


def all_attrs(file: OpenFile, *, every_group: bool) -> Attrs:
    """The file's, with those of its groups under names such as "g/units"."""
    assert file.source is not None
    if file.uuid is not None and footer_table.read_table(file.source):
        return file.attrs.copy()  # it has its index, so no other program has changed it
    names = groups_of(file.arrays)
    if file.uuid is None and not every_group:
        return _with_groups(file, names, file.group_attrs)
    own = set(file.arrays).difference(file.added) if file.uuid is not None else ()
    with contextlib.closing(Hdf5File(file.source, True)) as source:
        listing = Listing(source, skip=own)
        names += listing.groups if every_group else ()
        return _with_groups(file, names, listing.group_attrs)


def _with_groups(file: OpenFile, names: list[str], attrs_of: Callable[[str], Attrs]) -> Attrs:
    # A group that is a sparse matrix has its attributes as an array does.
    owners = {name: attrs_of(name) for name in names if name and name not in file.arrays}
    return joined_attrs(file.path, file.attrs, owners)


def of_h5py_object(owner: h5py.HLObject) -> Attrs:
    """As gpuarr shows them when it opens the file itself."""
    file = owner.file
    attrs = read_attrs(owner, file.filename, file.id.get_filesize(), partial(name_in, owner))
    return netcdf.tidy(attrs) if "_NCProperties" in file.attrs else attrs
