"""Fast, checksummed GPU-to-disk array storage, in standard HDF5 and Blosc2 files.

gpuarr.save(matrix, "matrix.h5")
matrix = gpuarr.load("matrix.h5", device=0)
"""

import importlib
from typing import TYPE_CHECKING, Any

from gpuarr import checkpoint
from gpuarr import dask as dask  # not in __all__, where it would hide Dask itself
from gpuarr.api.arrays import Array
from gpuarr.api.file import File
from gpuarr.api.loading import load, verify
from gpuarr.api.opening import open
from gpuarr.api.saving import Report, save
from gpuarr.api.writer import Writer
from gpuarr.datasets.dataset import Dataset
from gpuarr.datasets.loader import Loader
from gpuarr.errors import CorruptFileError, DeviceError, GpuarrError, UnsupportedError

if TYPE_CHECKING:
    from gpuarr.packing.pack import PackReport, pack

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
    "checkpoint",
    "load",
    "open",
    "pack",
    "save",
    "verify",
]


def __getattr__(name: str) -> Any:
    """These are imported on first use, to keep `import gpuarr` quick."""
    if name in ("dcp", "lightning"):  # which import torch
        return importlib.import_module(f"gpuarr.{name}")
    if name in ("pack", "PackReport"):
        from gpuarr.packing import pack as module

        return getattr(module, name)
    raise AttributeError(f"module 'gpuarr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
