"""xarray's engine reads lazily, and also opens files that did not come from xarray."""

import pickle

import numpy as np
import pytest

import gpuarr
from gpuarr.api.arrays import Array
from gpuarr.cli import main
from tests.labelled.samples import assert_whole, weather, xr


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.fixture
def reads(monkeypatch):
    """The name of each array that is read, and the shape that is read of it."""
    reads, read = [], Array.read

    def counted(array, *arguments, **options):
        values = read(array, *arguments, **options)
        reads.append((array.name, values.shape))
        return values

    monkeypatch.setattr(Array, "read", counted)
    return reads


def test_only_what_is_selected_is_read(path, reads):
    gpuarr.save(weather().drop_vars("model_day"), path)
    with xr.open_dataset(path, engine="gpuarr", drop_variables=["wet", "absent"]) as dataset:
        assert {name for name, _ in reads} == {"time", "x"}
        assert "wet" not in dataset
        reads.clear()
        assert dataset["t"].sel(x="Oslo", time="2020-01-03T00").values.tolist() == [3.25, 4]
        assert reads == [("t", (1, 2, 1))]


@pytest.mark.parametrize(
    "key",
    [
        {"time": -1, "x": [2, 0, 2]},
        {"time": [3, 1], "y": 0, "x": [0, 2]},
        {"time": slice(None, None, -2), "x": slice(1, 1)},
        {"time": ("p", [0, 3]), "x": ("p", [2, 1])},
        {"y": [], "x": [True, False, True]},
    ],
)
def test_selections(path, key):
    dataset = weather().assign(notes=("x", np.array(["a\0", "b", "c"], object)))
    key = {dim: xr.Variable(*at) if isinstance(at, tuple) else at for dim, at in key.items()}
    gpuarr.save(dataset, path)
    with xr.open_dataset(path, engine="gpuarr") as found:
        xr.testing.assert_identical(found.isel(key).load(), dataset.isel(key))


def test_a_closed_or_pickled_dataset_opens_its_own_file_again(path):
    gpuarr.save(weather(), path)
    with xr.open_dataset(path, engine="gpuarr") as dataset:
        pickled = pickle.dumps(dataset)
    assert_whole(dataset, weather())
    assert_whole(pickle.loads(pickled), weather())
    gpuarr.save(weather(), path)
    with pytest.raises(gpuarr.GpuarrError, match="was replaced"):
        pickle.loads(pickled).load()


def test_a_misspelt_option_is_refused(path):
    gpuarr.save(weather(), path)
    with pytest.raises(TypeError, match="'grop'"):
        xr.open_dataset(path, engine="gpuarr", grop="run")


def test_a_url_and_its_credentials(bucket):
    gpuarr.save(weather(), url := bucket.at("a.h5"), **bucket.options)
    with xr.open_dataset(url, engine="gpuarr", chunks={}, **bucket.options) as dataset:
        assert b"dummy-secret" not in pickle.dumps(dataset)
        assert_whole(dataset.compute(), weather())


def test_a_plain_array(path):
    values = np.arange(6.0).reshape(2, 3)
    for dims in (None, ("y", "x")):
        gpuarr.save(values, path, dims=dims, attrs={"units": "mm"})
        expected = xr.DataArray(values, dims=dims, name="data", attrs={"units": "mm"})
        assert_whole(xr.load_dataarray(path, engine="gpuarr"), expected)


def test_a_plain_mapping(path):
    sparse = pytest.importorskip("scipy.sparse")
    days = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
    arrays = {"day": days, "a": np.eye(2, 3), "b": np.ones(3), "text": ["a", "bc"], "run/n": 7}
    arrays["matrix"] = sparse.csr_array(arrays["a"])
    gpuarr.save(arrays, path, dims={"a": ("day", None)})
    expected = {
        "a": (("day", "dim_1"), arrays["a"]),
        "b": ("dim_0_3", arrays["b"]),
        "text": ("dim_0_2", np.array(arrays["text"], object)),
        "matrix": (("dim_0_2", "dim_1"), arrays["a"]),
    }
    assert_whole(xr.load_dataset(path, engine="gpuarr"), xr.Dataset(expected, {"day": days}))
    assert_whole(xr.load_dataset(path, engine="gpuarr", group="run"), xr.Dataset({"n": 7}))


@pytest.mark.parametrize(
    "decoding", [{}, {"decode_times": False}, {"mask_and_scale": False}, {"decode_cf": False}]
)
def test_a_netcdf_file_is_decoded_by_xarray(tmp_path, decoding):
    pytest.importorskip("netCDF4")
    packing = {"dtype": "i2", "scale_factor": np.float32(0.25), "_FillValue": -1}
    path = tmp_path / "a.nc"
    weather().to_netcdf(path, engine="netcdf4", encoding={"t": packing, "owner": {"dtype": "S1"}})
    expected = xr.load_dataset(path, engine="netcdf4", **decoding)
    found = xr.load_dataset(path, engine="gpuarr", **decoding)
    xr.testing.assert_identical(found, expected)
    assert found["t"].dtype == expected["t"].dtype


def test_edits_show(path):
    dataset = weather()
    dataset["t"].attrs |= {"raw": b"\xff", "pair": (1, 2)}
    gpuarr.save(dataset, path)
    with gpuarr.open(path, mode="r+") as file:
        file["t"][0] = dataset["t"][0] = 9
        for attrs in (file["t"].attrs, dataset["t"].attrs):
            attrs.update(raw="東", pair=[1, 2, 3], units="K")
        file["more"] = np.ones(5)
    assert_whole(xr.load_dataset(path, engine="gpuarr"), dataset.assign(more=("dim_0", np.ones(5))))


@pytest.mark.parametrize("make", [weather, lambda: weather()["owner"]])
@pytest.mark.parametrize("how", ["save", "convert"])
def test_a_copy_is_whole(path, make, how):
    gpuarr.save(original := make(), path)
    if how == "save":
        gpuarr.save(gpuarr.open(path), path.with_name("b.h5"), codec="gzip")
    else:
        assert main(["convert", str(path), str(path.with_name("b.h5"))]) == 0
    load = xr.load_dataset if make is weather else xr.load_dataarray
    assert_whole(load(path.with_name("b.h5"), engine="gpuarr"), original)


def test_a_time_that_an_edit_put_out_of_range_does_not_wrap_around(path):
    gpuarr.save(weather(), path)
    with gpuarr.open(path, mode="r+") as file:
        file["time"][3] = np.datetime64("3000-01-01")
    with pytest.raises(OverflowError, match="drop_variables"):
        xr.load_dataset(path, engine="gpuarr")
    assert_whole(
        xr.load_dataset(path, engine="gpuarr", drop_variables="time"), weather().drop_vars("time")
    )
    assert gpuarr.load(path, name="time")[3] == np.datetime64("3000-01-01")


def test_what_was_saved_undecoded_is_decoded_once_and_only_on_request(path):
    packed = ("time", np.int16([4, -9]), {"scale_factor": 0.5, "_FillValue": -9})
    raw = xr.Dataset({"t": packed}, {"time": ("time", [0, 1], {"units": "days since 2000-01-01"})})
    gpuarr.save(raw, path)
    assert_whole(xr.load_dataset(path, engine="gpuarr"), raw)
    found = xr.load_dataset(path, engine="gpuarr", mask_and_scale=True)
    assert_whole(found, xr.decode_cf(raw, decode_times=False))
    gpuarr.save(decoded := xr.decode_cf(raw), path)
    found = xr.load_dataset(path, engine="gpuarr", mask_and_scale=True, decode_times=True)
    assert_whole(found, decoded)
    gpuarr.save(weather(), path)
    options = {"mask_and_scale": True, "decode_times": True, "decode_coords": "all"}
    assert_whole(xr.load_dataset(path, engine="gpuarr", **options), weather())


def test_times_keep_the_units_and_calendar_of_their_encoding(path):
    dataset, units = weather(), "days since 1850-01-01"
    calendars = {"time": "standard", "model_day": "360_day"}
    for name, calendar in calendars.items():
        dataset[name].encoding = {"units": units, "calendar": calendar}
    gpuarr.save(dataset, path)
    found = xr.load_dataset(path, engine="gpuarr")
    assert_whole(found, dataset)
    for name in calendars:
        assert found[name].encoding.items() >= dataset[name].encoding.items()
