"""Checking that NetCDF's readers see a file as gpuarr does."""

import warnings

import h5py
import numpy as np

import gpuarr


def labels_in(path):
    """Each array's dims, and its attributes with their NumPy types."""
    with gpuarr.open(path) as file:
        return {name: (array.dims, repr(array.attrs.typed())) for name, array in file.items()}


def netcdf_dims(path):
    """Each dense array's dimensions, on which both readers agree. The codec must be gzip."""
    import h5netcdf

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of its build against another NumPy
        import netCDF4

    gpuarr.verify(path)
    found = {}
    with (
        gpuarr.open(path) as ours,
        h5py.File(path) as plain,
        h5netcdf.File(path, phony_dims="sort") as first,
        netCDF4.Dataset(path) as second,
    ):
        second.set_auto_maskandscale(False)
        second.set_auto_chartostring(False)
        for name, array in ours.items():
            if type(array) is gpuarr.Array:
                found[name] = first[name].dimensions
                if not any(dim.startswith("phony_dim") for dim in found[name]):
                    assert second[name].dimensions == found[name], name
                for reader in (first, second):
                    assert reader[name].shape == array.shape, name
                    if array.size:
                        np.testing.assert_array_equal(reader[name][...], array[...], name)
                for axis in plain[name].dims:
                    for scale in axis.values():
                        assert h5py.h5ds.is_attached(plain[name].id, scale.id, axis._dimension)
        assert _variables(first) == _variables(second)
    return found


def _variables(group):
    inner = {name: _variables(each) for name, each in group.groups.items()}
    return set(group.variables), inner
