"""The attributes of an HDF5 file's groups, for a copy of it."""

import contextlib

import h5py

from gpuarr.api.group_attrs import groups_of, joined_attrs
from gpuarr.errors import UnsupportedError
from gpuarr.formats.arrays import Attrs
from gpuarr.formats.foreign.hdf5 import netcdf
from gpuarr.formats.foreign.hdf5.links import Hdf5File, as_link
from gpuarr.formats.foreign.hdf5.listing import Listing
from gpuarr.formats.hdf5 import footer_table
from gpuarr.formats.hdf5.attributes import read_attrs
from gpuarr.kinds.opening import OpenFile


def all_attrs(file: OpenFile, *, every_group: bool, as_shown: bool = False) -> Attrs:
    """The file's, with those of its groups under names such as "g/units"."""
    assert file.source is not None
    if file.uuid is not None and footer_table.read_table(file.source):
        return file.attrs.copy()  # it has its index, so no other program has changed it
    owners = {}
    with contextlib.closing(Hdf5File(file.source, True)) as source:
        for name in groups_of(file.arrays):
            with source.guard(repr(name)):
                if found := source.follow((), name.encode(errors="surrogateescape"), []):
                    owners[name] = found[0].attrs_of(as_link(found[1]))
        if every_group:
            own = set(file.arrays).difference(file.added) if file.uuid is not None else ()
            for name, (holder, path) in Listing(source, skip=own).groups.items():
                if name and name not in owners:
                    owners[name] = holder.attrs_of(as_link(path))
        with source.guard("its attributes"):
            is_netcdf = "_NCProperties" in source.hdf5.attrs
    # A group that is a sparse matrix has its attributes as an array does.
    owners = {name: attrs for name, attrs in owners.items() if name not in file.arrays}
    if is_netcdf and file.uuid is None:
        owners = {name: netcdf.tidy(attrs) for name, attrs in owners.items()}
    return joined_attrs(file.path, file.attrs, owners)


def of_h5py_object(owner: h5py.HLObject) -> Attrs:
    """As gpuarr shows them when it opens the file itself."""
    file = owner.file

    def name_of(reference: h5py.Reference) -> str | None:
        if isinstance(reference, h5py.RegionReference):
            raise UnsupportedError("it holds region references")
        return file[reference].name if reference else None

    attrs = read_attrs(owner, file.filename, file.id.get_filesize(), name_of)
    return netcdf.tidy(attrs) if "_NCProperties" in file.attrs else attrs
