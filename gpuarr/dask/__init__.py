"""Saving and loading Dask arrays, for data that outgrows one GPU or one machine.

gpuarr.dask.save(x, "matrix.h5")
x = gpuarr.dask.load("matrix.h5", device="cuda")
"""

from gpuarr.dask.loading import load
from gpuarr.dask.saving import save

__all__ = ["load", "save"]
