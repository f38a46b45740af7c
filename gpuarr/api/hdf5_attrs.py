"""The attributes of an HDF5 file's groups, for a copy of it."""

import contextlib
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
    return joined_attrs(file.path, file.attrs, of_groups(file, every_group))


def of_groups(file: OpenFile, every_group: bool) -> dict[str, Attrs]:
    """Those that are not yet among the file's. Without `every_group`, only around its arrays."""
    assert file.source is not None
    if file.uuid is not None and footer_table.read_table(file.source):
        return {}  # it has its index, so no other program has changed it
    # A group that is a sparse matrix has its attributes as an array does.
    known = {"", *file.arrays, *file.xarray.get("attr_groups", ())}
    names = groups_of(file.arrays)
    if file.uuid is None and not every_group:
        return {name: file.group_attrs(name) for name in names if name not in known}
    own = set(file.arrays).difference(file.added) if file.uuid is not None else ()
    with contextlib.closing(Hdf5File(file.source, True)) as source:
        listing = Listing(source, skip=own)
        names += listing.groups if every_group else ()
        return {name: listing.group_attrs(name) for name in names if name not in known}


def of_h5py_object(owner: h5py.HLObject) -> Attrs:
    """As gpuarr shows them when it opens the file itself."""
    file = owner.file
    attrs = read_attrs(owner, file.filename, file.id.get_filesize(), partial(name_in, owner))
    return netcdf.tidy(attrs) if "_NCProperties" in file.attrs else attrs
