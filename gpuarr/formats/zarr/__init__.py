"""Zarr stores, which `gpuarr convert` reads and writes through zarr-python."""
