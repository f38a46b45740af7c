"""A colleague without gpuarr sees named dimensions, coordinates, times and text."""

import datetime
import warnings

import hdf5plugin  # noqa: F401 (it gives h5netcdf the filter)
import numpy as np
import pytest

import gpuarr
from tests.labelled.samples import cftime, weather, xr

netcdf = pytest.importorskip("netCDF4")
pytest.importorskip("h5netcdf")

# netCDF4 has an HDF5 library of its own, which finds the filter only through the environment.
READERS = [("h5netcdf", "auto"), ("netcdf4", "gzip")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def assert_identical(found, expected):
    for each in (found, *found.coords.values(), *getattr(found, "data_vars", {}).values()):
        each.attrs = {n: value for n, value in each.attrs.items() if not n.startswith("__gpuarr")}
    xr.testing.assert_identical(found, expected)


@pytest.mark.parametrize(("engine", "codec"), READERS)
def test_xarrays_other_engines(path, engine, codec):
    gpuarr.save(weather(), path, codec=codec)
    assert_identical(xr.load_dataset(path, engine=engine), weather())
    gpuarr.save(gpuarr.open(path), path, codec=codec)
    assert_identical(xr.load_dataset(path, engine=engine), weather())
    gpuarr.save(weather()["t"], path, codec=codec)
    assert_identical(xr.load_dataarray(path, engine=engine), weather()["t"])


def test_what_another_engine_opened_is_saved_again(path):
    gpuarr.save(weather(), path)
    gpuarr.save(xr.load_dataset(path, engine="h5netcdf"), path)
    xr.testing.assert_identical(xr.load_dataset(path, engine="gpuarr"), weather())


def test_values_that_an_editor_replaces_get_their_own_units(path):
    gpuarr.save(dataset := weather(), path)
    new = {
        "time": dataset["time"].values + np.timedelta64(1, "ns"),
        "model_day": np.array([0.5, 1.5]),
        "owner": np.array([1, 2]),
    }
    with gpuarr.open(path, mode="r+") as file:
        for name, values in new.items():
            file[name] = values
            dataset[name] = dataset[name].dims, values, dataset[name].attrs
    for engine in ("gpuarr", "h5netcdf"):
        assert_identical(xr.load_dataset(path, engine=engine), dataset)


def test_netcdf4_by_itself(path):
    dataset = weather().assign(due=("y", np.array(["2030-01-01", "NaT"], "M8[s]")))
    gpuarr.save(dataset, path, codec="gzip")
    with netcdf.Dataset(path) as file:
        assert file["t"].dimensions == ("time", "y", "x")
        assert file["x"][:].tolist() == ["Zürich", "Oslo", "東京"]
        assert (file.title, file["height"].units) == ("Väder", "m")
        dates = {
            name: netcdf.num2date(file[name][:], file[name].units, file[name].calendar).tolist()
            for name in ("time", "due", "model_day")
        }
    assert dates["time"][1] == datetime.datetime(2020, 1, 2, 6)
    assert dates["due"] == [datetime.datetime(2030, 1, 1), None]
    assert dates["model_day"] == dataset["model_day"].values.tolist()


@pytest.mark.parametrize(("engine", "codec"), READERS)
def test_bytes_and_dates_far_from_1970(path, engine, codec):
    dates = [cftime.DatetimeNoLeap(year, 1, 1, microsecond=year) for year in (1, 203, 501)]
    variables = {"flags": (("y", "x"), [[b"a", b""], [b"\xff", b"c"]]), "dates": ("n", dates)}
    dataset = xr.Dataset({**variables, "raw": ("y", [b"\xff\0\xfe", b"ok"])})
    gpuarr.save(dataset, path, codec=codec)
    with warnings.catch_warnings(action="ignore"):  # that it falls back to cftime
        assert_identical(xr.load_dataset(path, engine=engine), dataset)
    np.testing.assert_array_equal(gpuarr.load(path, "cpu")["raw"], dataset["raw"], strict=True)
