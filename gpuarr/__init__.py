"""Fast, checksummed GPU-to-disk array storage, in standard HDF5 and Blosc2 files.

gpuarr.save(matrix, "matrix.h5")
matrix = gpuarr.load("matrix.h5", device=0)
"""

from gpuarr import dask as dask  # not in __all__, where it would hide Dask itself
from gpuarr.datasets.dataset import Dataset
from gpuarr.datasets.loader import Loader
from gpuarr.datasets.packing.pack import PackReport, pack
from gpuarr.errors import CorruptFileError, DeviceError, GpuarrError, UnsupportedError
from gpuarr.file import Array, File, open
from gpuarr.loading import load, verify
from gpuarr.saving import Report, save
from gpuarr.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CorruptFileError",
    "Dataset",
    "DeviceError",
    "File",
    "GpuarrError",
    "Loader",
    "PackReport",
    "Report",
    "UnsupportedError",
    "Writer",
    "load",
    "open",
    "pack",
    "save",
    "verify",
]
