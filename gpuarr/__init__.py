"""Fast, checksummed GPU-to-disk array storage, in standard HDF5 and Blosc2 files.

gpuarr.save(matrix, "matrix.h5")
matrix = gpuarr.load("matrix.h5", device=0)
"""

from gpuarr import dask as dask  # not in __all__, where it would hide Dask itself
from gpuarr.errors import CorruptFileError, DeviceError, GpuarrError, UnsupportedError
from gpuarr.file import Array, File, open
from gpuarr.loading import load, verify
from gpuarr.saving import Report, save

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CorruptFileError",
    "DeviceError",
    "File",
    "GpuarrError",
    "Report",
    "UnsupportedError",
    "load",
    "open",
    "save",
    "verify",
]
