"""The HDF5 type that holds each dtype's bits."""

import h5py
import numpy as np

from gpuarr.layout.dtypes import bits_dtype, is_extension, replace_leaves

# Exponent and mantissa bits of the extension floats that follow IEEE's rules, as HDF5's do.
_IEEE_LIKE = {"bfloat16": (8, 7), "float8_e5m2": (5, 2)}


def _stand_in(leaf: np.dtype) -> np.dtype:
    if leaf.kind in "mM":
        return np.dtype("i8").newbyteorder(leaf.byteorder)
    if leaf.kind == "U":
        return np.dtype(f"V{leaf.itemsize}")
    return bits_dtype(leaf) if is_extension(leaf) else np.dtype(leaf.str)


def hdf5_type(dtype: np.dtype) -> h5py.h5t.TypeID:
    if is_extension(dtype) and dtype.isnative and dtype.name in _IEEE_LIKE:
        exponent, mantissa = _IEEE_LIKE[dtype.name]
        custom = h5py.h5t.IEEE_F32LE.copy()
        custom.set_fields(exponent + mantissa, mantissa, exponent, 0, mantissa)
        custom.set_ebias(2 ** (exponent - 1) - 1)
        custom.set_precision(8 * dtype.itemsize)
        custom.set_size(dtype.itemsize)
        return custom
    try:
        found = h5py.h5t.py_create(replace_leaves(dtype, _stand_in), logical=True)
        if found.get_size() == dtype.itemsize and dtype.names != () and len(found.encode()) < 60000:
            return found
    except (TypeError, ValueError, RuntimeError):
        pass
    # Records with overlapping, empty or very many fields.
    return h5py.h5t.py_create(np.dtype(f"V{dtype.itemsize}"))
