"""The packages that gpuarr runs without. A test that needs one is skipped where it is missing."""

from importlib.util import find_spec

import pytest

OPTIONAL = {
    *("dask", "distributed", "huggingface_hub", "hypothesis", "jax", "matplotlib", "pandas", "PIL"),
    *("psutil", "safetensors", "scipy", "skimage", "sklearn", "torch", "xdist", "zarr"),
    *("anndata", "h5netcdf", "moto", "netCDF4", "obstore", "tensorstore", "xarray", "zipnn"),
    *("cftime", "flax", "lightning", "omegaconf", "optax"),
}


def skip_without(*packages):
    """Like pytest.importorskip, for packages that this process need not import."""
    if missing := [package for package in packages if not find_spec(package)]:
        pytest.skip(f"needs {' and '.join(missing)}", allow_module_level=True)
