"""Zarr stores, which `gpuarr convert` writes through zarr-python. `foreign.zarr` reads them."""
