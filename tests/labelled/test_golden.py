"""The files that an earlier release saved from xarray open whole."""

from pathlib import Path

import numpy as np
import pytest

import gpuarr
from tests.labelled.samples import assert_whole, golden, xr

FOLDER = Path(__file__).parents[1] / "golden" / "format-1-xarray"


@pytest.mark.parametrize("name", golden())
def test_it_opens_whole(name):
    expected, path = golden()[name], FOLDER / name
    gpuarr.verify(path)
    if isinstance(expected, xr.DataArray):
        assert_whole(xr.load_dataarray(path, engine="gpuarr"), expected)
        np.testing.assert_array_equal(gpuarr.load(path, "cpu"), expected.values, strict=True)
    else:
        found = xr.load_dataset(path, engine="gpuarr")
        assert_whole(found, expected)
        assert found["time"].encoding.items() >= expected["time"].encoding.items()
        for text in {"x", "flags"} & expected.variables.keys():
            assert gpuarr.load(path, "cpu")[text].tolist() == expected[text].values.tolist()
